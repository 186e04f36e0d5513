#!/usr/bin/env bash
# Installs what parts of `./test.sh --all` need, from Debian, conda-forge and PyPI, and skips what is there. Needs root.
# usage: tests/install.sh [suites] [windows] [arm] [type-check] [packages]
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

for part; do
  case $part in
    suites)
      debian iproute2 mpich openmpi-bin redis-server slurm-client slurmctld slurmd
      conda torch pytorch-cpu=2.13 'libblas=*=*openblas'
      conda go go-nocgo=1.26
      [[ -d third_party/tensorflow ]] ||
        target/tools/bin/pip install --quiet --disable-pip-version-check --no-compile --target third_party/tensorflow 'tensorflow-cpu==2.22.*'
      ;;
    windows)
      # Without the preloader, a process now and then fails to start.
      debian cmake g++-mingw-w64-x86-64-posix wine wine64 wine64-preloader
      cross_toolchain
      CONDA_OVERRIDE_WIN=10 conda windows-python --no-deps --platform win-64 python=3.11 libffi libzlib vc14_runtime
      ;;
    arm) debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user && cross_toolchain ;;
    type-check) cross_toolchain ;;
    packages)
      debian cmake git pkg-config
      conda oldest-rust --no-deps rust{,-std-x86_64-unknown-linux-gnu}="$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)"
      ;;
  esac
done
