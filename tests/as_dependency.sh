#!/usr/bin/env bash
# Builds crates that depend on anyccl as users' crates do, with features that this workspace never has.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD crate=$PWD/target/dependent
# This reuses the macros and dependencies that are built already.
export CARGO_TARGET_DIR=$root/target
mkdir -p "$crate/src"
cp Cargo.lock "$crate"
cd "$crate"

depend_on() { printf 'package = { name = "dependent", edition = "2024" }\nworkspace = {}\n[dependencies]\n%s\n' "$1" >Cargo.toml; }
cp "$root/examples/all_reduce.rs" src/main.rs

echo "default features: what is not compiled in names its feature"
depend_on "anyccl = { path = '$root' }"
cargo run --quiet
for setting in BACKEND=nccl BACKEND=rccl BACKEND=ucx DEVICE=cuda; do
  if output=$(env "ANYCCL_$setting" cargo run --quiet 2>&1); then echo "FAILED: ANYCCL_$setting was accepted"; exit 1; fi
  grep -F "the Cargo feature \`${setting#*=}\`" <<<"$output"
done

echo "with the bridge, beside cudarc with dynamic-linking"
depend_on "anyccl = { path = '$root', features = ['nccl', 'rccl', 'ucx'] }
anyccl-cudarc = { path = '$root/bindings/cudarc' }
cudarc = { version = '0.19', default-features = false, features = ['std', 'driver', 'nvrtc', 'dynamic-linking', 'cuda-12090'] }"
CUDA_HOME=$root/third_party/cuda/nvidia/cuda_runtime cargo check --quiet
