# shellcheck shell=bash
# Shared by the scripts that install anyccl in a scratch folder. They use one build, made with the oldest supported Rust.
source=$PWD
scratch=$(mktemp -d)
prefix=$scratch/moved
trap 'rm -rf "$scratch"' EXIT
export PATH=$source/third_party/oldest-rust/bin:$PATH ANYCCL_TIMEOUT=60 PYTHONDONTWRITEBYTECODE=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export CARGO_PROFILE_DEV_DEBUG=0 CARGO_TARGET_DIR=$source/target/installed
export PIP_CONSTRAINT=$source/tests/constraints.txt
step() { printf '\n== %s\n' "$*"; }

# usage: has_lines COUNT TEXT
# Fails unless exactly that many lines of its input contain the text.
has_lines() {
  local found
  # grep fails when it counts 0. After a real error it prints no count, so the comparison fails.
  found=$(grep -cF "$2") || true
  [[ $found == "$1" ]] || { echo "FAILED: $found lines have '$2', and $1 should" >&2; return 1; }
}

install_with_cmake() {
  cmake -S "$source/cmake" -B "$scratch/build" -DCMAKE_BUILD_TYPE=Debug -DANYCCL_TARGET_DIR="$CARGO_TARGET_DIR" >/dev/null
  cmake --build "$scratch/build"
  cmake --install "$scratch/build" --prefix "$scratch/staged" >/dev/null
  mv "$scratch/staged" "$prefix"
}
