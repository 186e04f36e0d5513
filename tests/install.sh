#!/usr/bin/env bash
# Installs what parts of `./test.sh` need, from Debian, conda-forge and PyPI, and skips what is there. All but `python`
# need root or micromamba. usage: tests/install.sh PART...
set -euo pipefail
cd "$(dirname "$0")/.."

debian() {
  dpkg --status "$@" >/dev/null 2>&1 && return
  [[ ${has_updated:-} ]] || apt-get update -qq
  has_updated=yes
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# usage: conda FOLDER ARGUMENT...
conda() {
  [[ $(cat "third_party/$1/.pin" 2>/dev/null) == "${*:2}" ]] && return
  rm -rf "third_party/$1"
  micromamba create -q -y -p "$PWD/third_party/$1" -c conda-forge "${@:2}"
  echo "${*:2}" >"third_party/$1/.pin"
}

cross_toolchain() {
  conda cross --no-deps actionlint=1.7.12 rust{,-src,-std-{{x86_64,aarch64}-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}}=1.94.0
}

oldest_rust() {
  local version
  version=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)
  conda oldest-rust --no-deps rust{,-std-x86_64-unknown-linux-gnu}="${version:?Cargo.toml has no rust-version}"
}

older_torch() { conda torch pytorch-cpu=2.13 'libblas=*=*openblas'; }

pip() { target/tools/bin/pip --quiet --disable-pip-version-check "$@"; }

# This torch has no fixed version, because the newest is what a new user gets.
newest_torch() {
  [[ -d third_party/python ]] || python3 -m venv --without-pip third_party/python
  pip --python third_party/python install --no-compile --upgrade --constraint tests/constraints.txt torch cloudpickle ml_dtypes mypy numpy
}

for part; do
  case $part in
    python) newest_torch ;;
    hosts) debian iproute2 nftables redis-server ;;
    features) conda nvcc cuda-nvcc-impl=12.9 cuda-cudart-dev=12.9 ;;
    launchers) debian iproute2 mpich openmpi-bin slurm-client slurmctld slurmd; older_torch ;;
    bindings) debian cmake pkg-config; oldest_rust; conda go go-nocgo=1.26 ;;
    older-torch) older_torch; conda oldest-torch pytorch-cpu=2.7 'libblas=*=*openblas' ;;
    torch-suite) older_torch; newest_torch ;;
    frameworks)
      debian iproute2
      newest_torch
      [[ -d third_party/tensorflow ]] || pip install --no-compile --target third_party/tensorflow 'tensorflow-cpu==2.22.*'
      # The frameworks can import the newest torch through this file, so pip fetches no second copy.
      [[ -d third_party/frameworks ]] || python3 -m venv --without-pip third_party/frameworks
      echo "$PWD"/third_party/python/lib/python*/site-packages >"$(echo third_party/frameworks/lib/python*/site-packages)/torch.pth"
      # torchft 0.2 cannot be imported with a later OpenTelemetry.
      pip --python third_party/frameworks install --no-compile --upgrade accelerate lightning torchft 'opentelemetry-sdk<1.46' transformers
      ;;
    windows)
      # Without the preloader, a process now and then fails to start.
      debian cmake g++-mingw-w64-x86-64-posix wine wine64 wine64-preloader
      cross_toolchain
      CONDA_OVERRIDE_WIN=10 conda windows-python --no-deps --platform win-64 python=3.11 libffi libzlib vc14_runtime
      ;;
    arm) debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user; cross_toolchain ;;
    type-check) cross_toolchain ;;
    packages) debian cmake git pkg-config; oldest_rust ;;
  esac
done
