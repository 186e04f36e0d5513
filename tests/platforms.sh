#!/usr/bin/env bash
# Builds for other systems, and runs the tests under Wine and qemu. `./test.sh` installs what this needs.
# usage: tests/platforms.sh build|run windows|arm|type-check...
set -euo pipefail
cd "$(dirname "$0")/.."
source=$PWD
# This toolchain has the other targets. For MinGW it has only the standard library's source, so Cargo builds that too.
export PATH=$source/third_party/cross/bin:$source/target/tools/bin:$PATH CARGO_TARGET_DIR=$source/target/cross
# The C library and the wheel are optimised as the tests are, so that they can share parts of one build.
export CARGO_PROFILE_DEV_DEBUG=0 CARGO_PROFILE_DEV_OPT_LEVEL=2
# Debug assertions are slow to compile and to emulate, and the native suites have them.
export CARGO_PROFILE_DEV_DEBUG_ASSERTIONS=false CARGO_PROFILE_DEV_OVERFLOW_CHECKS=true
# Only MinGW needs this, but the targets share their macros, which Cargo builds again whenever it changes.
export RUSTC_BOOTSTRAP=1
unset "${!ANYCCL_@}" "${!SUITE_@}"
threads=(--test-threads $((2 * $(nproc))))
step() { printf '\n== %s\n' "$*"; }

# usage: shows TEXT
# Copies its input to its output, and fails unless some line contains the text.
shows() { awk -v text="$1" '{ print } index($0, text) { found = 1 } END { exit !found }'; }

windows=x86_64-pc-windows-gnu
installed=$CARGO_TARGET_DIR/installed
for_windows() {
  CARGO_UNSTABLE_BUILD_STD=std,panic_unwind CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=/usr/lib/wine/wine64 \
    CARGO_UNSTABLE_FEATURE_UNIFICATION=true CARGO_RESOLVER_FEATURE_UNIFICATION=workspace "$@"
}
windows_cargo_test=(cargo test --locked --target "$windows")
# usage: windows_tests SELECTION
windows_tests() {
  for_windows tests/selections.py run "$1" -- "${windows_cargo_test[@]}" --test suite --test cli -- "${threads[@]}" </dev/null
}
wine() { timeout 300 /usr/lib/wine/wine64 "$@"; }

build_windows() {
  step "building for Windows"
  tests/stand_ins/build.sh windows
  rm -rf "$installed"
  local cross=(-DCMAKE_SYSTEM_NAME=Windows "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc" -DCMAKE_BUILD_TYPE=Debug)
  cmake -S cmake -B "$installed/build" "${cross[@]}" -DANYCCL_TARGET_DIR="$CARGO_TARGET_DIR" -DANYCCL_RUST_TARGET=$windows >/dev/null
  for_windows cmake --build "$installed/build"
  cmake --install "$installed/build" --prefix "$installed" >/dev/null
  cmake -S bindings/c/tests/consumer -B "$installed/consumer" "${cross[@]}" -DCMAKE_PREFIX_PATH="$installed" >/dev/null
  cmake --build "$installed/consumer" >/dev/null
  for_windows maturin build --quiet --locked --profile dev --target $windows --out "$installed"
  for_windows "${windows_cargo_test[@]}" --no-run --test suite --test cli
}

# Wine's server keeps some sockets of killed processes, and then spins on them. So each step gets a new server.
# Only the server of this checkout's WINEPREFIX is ended.
wine_step() {
  step "Wine: $1"
  /usr/lib/wine/wineserver --kill 2>/dev/null || true
  /usr/lib/wine/wineserver --wait
  /usr/lib/wine/wineserver --persistent </dev/null >/dev/null 2>&1
  wine wineboot </dev/null >/dev/null 2>&1
}

run_windows() {
  export WINEPREFIX=$source/target/wine WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml=
  mkdir -p "$WINEPREFIX"
  trap '/usr/lib/wine/wineserver --kill >/dev/null 2>&1 || true' EXIT

  wine_step "conformance, and run, bench and doctor"
  cp target/stand_ins/windows/bcryptprimitives.dll "$WINEPREFIX/drive_c/windows/system32"
  windows_tests wine-conformance

  wine_step "failures"
  windows_tests wine-failures
  if [[ ${WINE_RUNS_ALL:-} ]]; then
    wine_step "every test"
    for_windows "${windows_cargo_test[@]}" -- "${threads[@]}" </dev/null
  fi

  wine_step "device buffers, with stand-ins for nvcuda.dll and nccl.dll that are found on PATH"
  WINEPATH=Z:$source/target/stand_ins/windows windows_tests wine-devices

  step "Wine: a Windows rank and a Linux rank in one job"
  local anyccl=$CARGO_TARGET_DIR/$windows/debug/anyccl.exe folder
  folder=$(mktemp -d)
  for linux_rank in 0 1; do
    (
      export WORLD_SIZE=2 ANYCCL_INTERFACE=127.0.0.1 ANYCCL_SECRET=0123456789abcdef
      RANK=$((1 - linux_rank)) ANYCCL_RENDEZVOUS=file:///Z:$folder wine "$anyccl" bench --op all -e 1M -f 32 --iters 2 </dev/null &
      RANK=$linux_rank ANYCCL_RENDEZVOUS=file://$folder target/debug/anyccl bench --op all -e 1M -f 32 --iters 2
      wait $!
    ) >"$folder/output"
    grep -c 'on tcp, 2 ranks' "$folder/output"
    grep '0 OK' "$folder/output"
  done
  rm -r "$folder"

  step "Wine: the C library"
  for backend in shm tcp; do
    WINEPATH=Z:$installed/bin ANYCCL_BACKEND=$backend wine "$anyccl" run -n 3 -- "$installed/consumer/operations.exe" </dev/null
  done
  wine "$anyccl" run -n 1 -- "$installed/consumer/bad_input.exe" </dev/null

  step "Wine: the wheel"
  local python=third_party/windows-python/python.exe
  pip install --quiet --disable-pip-version-check --upgrade --platform win_amd64 --only-binary :all: --target "$installed/site" "$installed"/*.whl
  export PYTHONPATH=Z:$installed/site
  # Wine 8 gives Python no console streams, so these are all pipes.
  true | wine $python -m anyccl doctor 2>&1 | cat
  true | wine $python -m anyccl run -n 2 -- $python bindings/python/tests/exit_early.py 2>&1 | shows 'rank 1 has left'
}

arm=aarch64-unknown-linux-gnu
# The compiler vectorises all the kernels for NEON only when it optimises as for a release.
arm_cargo_test=(cargo --config profile.dev.package.anyccl.opt-level=3 test --locked --target "$arm" --package anyccl --lib --test suite)
for_arm() {
  # qemu's default processor has SVE and pointer authentication, and is far slower to emulate.
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64 \
    QEMU_CPU=cortex-a72 QEMU_LD_PREFIX=/usr/aarch64-linux-gnu SUITE_EMULATOR=qemu-aarch64 "$@"
}

build_arm() {
  step "building for AArch64"
  for_arm "${arm_cargo_test[@]}" --no-run
}

run_arm() {
  step "qemu: kernels and conformance on AArch64"
  echo "NOT RUN: shm_method = read, since qemu has no process_vm_readv"
  for_arm tests/selections.py run arm -- "${arm_cargo_test[@]}" -- "${threads[@]}"
  local library code
  library=$(find "$CARGO_TARGET_DIR/$arm/debug/deps" -name 'libanyccl-*.rlib' -printf '%T@ %p\n' | sort -n | tail -1 | cut -d' ' -f2)
  # objdump may fail on the archive's metadata. If it disassembles nothing, the searches below fail.
  code=$(aarch64-linux-gnu-objdump --disassemble "$library" 2>/dev/null || true)
  for instruction in 'fadd\s+v\S+4s' 'fadd\s+v\S+2d' 'add\s+v\S+16b' 'fcvtl\s+v'; do
    grep -m1 -E "\s$instruction" <<<"$code" || { echo "FAILED: the kernels have no $instruction"; exit 1; }
  done
}

build_type-check() {
  for target in x86_64-pc-windows-msvc aarch64-apple-darwin; do
    step "type-checking for $target"
    # With this, Cargo skips ring's build script, which would need that system's C compiler.
    local ring
    ring=ring_core_$(cargo pkgid ring | sed 's/.*@//; s/\./_/g')_
    cargo clippy --locked --workspace --all-targets --target $target --config "target.$target.$ring.rustc-link-lib=[]" -- -D warnings
  done
}

run_type-check() { :; }

[[ $# -ge 2 && ($1 == build || $1 == run) ]] || { echo "usage: $0 build|run windows|arm|type-check..." >&2; exit 2; }
for part in "${@:2}"; do "$1_$part"; done
