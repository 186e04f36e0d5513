#!/usr/bin/env bash
# Installs anyccl in every way that a user can, outside the checkout, and runs a two-rank all_reduce with each. It builds
# with the oldest Rust that is supported. `./test.sh packages` installs what this needs.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/as_a_user.sh
. tests/as_a_user.sh
tools=$source/target/tools/bin

# Users install from a repository. This one has the working tree, committed or not, less the files that were deleted.
mkdir "$scratch/repository"
git ls-files -z --cached --others --exclude-standard | tar --create --null --ignore-failed-read --files-from - | tar --extract --directory "$scratch/repository"
git -C "$scratch/repository" init --quiet
git -C "$scratch/repository" add --all
git -C "$scratch/repository" -c user.name=test -c user.email=test@localhost commit --quiet --message test
url=file://$scratch/repository
cd "$scratch"

# usage: on_two_ranks TEXT ANYCCL PROGRAM...
on_two_ranks() {
  local output
  output=$(timeout 120 "$2" run -n 2 -- "${@:3}")
  echo "$output"
  has_lines 2 "$1" <<<"$output"
}
bench() { timeout 120 "$1" bench -n 2 -b 1K -e 1K | grep '0 OK'; }

# usage: new_crate DEPENDENCY
new_crate() {
  mkdir -p crate/src
  cp "$source/examples/all_reduce.rs" crate/src/main.rs
  # The lock file picks the versions that are built already.
  cp "$source/Cargo.lock" crate
  printf 'package = { name = "user", edition = "2024" }\n[dependencies]\nanyccl = { %s }\n' "$1" >crate/Cargo.toml
  cargo build --quiet --manifest-path crate/Cargo.toml
  on_two_ranks "the sums are" from-git/bin/anyccl "$CARGO_TARGET_DIR/debug/user"
}

# usage: pip_install NAME WHAT
pip_install() {
  python3 -m venv --without-pip "$1"
  MATURIN_PEP517_ARGS="--profile dev" "$tools/pip" --quiet --python "$1" install --no-cache-dir "$2"
  on_two_ranks 42 "$1/bin/anyccl" "$1/bin/python" -c "import anyccl, array; a = array.array('i', [21]); anyccl.connect().all_reduce(a); print(a[0])"
}

step "cargo install --git"
cargo --version
cargo install --quiet --debug --locked --git "$url" --root from-git anyccl-cli
bench from-git/bin/anyccl

step "a new crate that depends on the git URL"
new_crate "git = '$url'"

step "the crates that cargo package makes"
(cd repository && cargo package --quiet --locked --no-verify --package anyccl --package anyccl-cli --package anyccl-cudarc)
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do tar --extract --file "$crate"; rm "$crate"; done
new_crate "path = '$(echo "$scratch"/anyccl-[0-9]*)'"
cargo build --quiet --manifest-path anyccl-cli-*/Cargo.toml --config "patch.crates-io.anyccl.path='$(echo "$scratch"/anyccl-[0-9]*)'"
bench "$CARGO_TARGET_DIR/debug/anyccl"
cargo check --quiet --manifest-path anyccl-cudarc-*/Cargo.toml --config "patch.crates-io.anyccl.path='$(echo "$scratch"/anyccl-[0-9]*)'"

step "the wheel"
(cd "$source" && "$tools/maturin" build --quiet --locked --profile dev --out "$scratch/wheel")
pip_install from-wheel wheel/*.whl

step "pip install of the sdist"
(cd repository && "$tools/maturin" sdist --out "$scratch/sdist" 2>&1 | tail -1)
pip_install from-sdist sdist/*.tar.gz

step "pip install of the git URL"
pip_install from-url "git+$url"

step "the CMake install"
install_with_cmake
flags_line=$(PKG_CONFIG_PATH=$(echo "$prefix"/lib*/pkgconfig) pkg-config --cflags --libs anyccl)
read -ra flags <<<"$flags_line"
cc "$source/bindings/c/examples/all_reduce.c" -o from_c "${flags[@]}"
LD_LIBRARY_PATH=$(echo "$prefix"/lib*) on_two_ranks "sum is 2.0" from-git/bin/anyccl ./from_c
