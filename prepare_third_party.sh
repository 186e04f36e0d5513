#!/usr/bin/env bash
# Fetches the vendor libraries and headers that the tests use into third_party/. Needs no root, and skips what is there.
# Building anyccl needs none of them.
set -euo pipefail
cd "$(dirname "$0")"
mkdir -p third_party
cd third_party

# usage: fetch NAME COMMAND...
# Runs the command in a scratch folder, which is renamed to NAME only when it is complete.
fetch() {
  local name=$1 pin="${*:2}"
  [[ $(cat "$name/.pin" 2>/dev/null) == "$pin" ]] && return
  echo "fetching $name"
  rm -rf "$name" "$name.partial"
  mkdir "$name.partial"
  (cd "$name.partial" && "${@:2}")
  echo "$pin" >"$name.partial/.pin"
  mv "$name.partial" "$name"
}

wheels() {
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: --target . "$@"
}

# Unpacks Debian packages. It keeps its own package index, since updating the system's needs root.
debs() {
  local apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/lists" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)")
  mkdir -p lists/partial
  "${apt[@]}" update
  "${apt[@]}" download "$@"
  for package in ./*.deb; do dpkg-deb --extract "$package" .; done
  rm -rf lists ./*.deb
}

fetch nccl wheels nvidia-nccl-cu12==2.32.7
fetch ucx wheels libucx-cu12==1.22.0
# The oldest release that is supported.
fetch ucx-1.17 wheels libucx-cu12==1.17.0.post1
# These have NVRTC, ptxas and cuda.h.
fetch cuda wheels nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-nvcc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79
# Unlike CUDA 12's NVRTC, this one does not look for its builtins in its own folder.
fetch nvrtc-13 wheels nvidia-cuda-nvrtc==13.0.88

# Debian 12 has UCX 1.13.1, which is too old and has to be refused, and HIP 5.2.3, for which there is no wheel.
if grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release; then
  fetch ucx-1.13 debs libucx0 libnuma1
  fetch hip debs libamdhip64-5 libamdhip64-dev libhsa-runtime64-1 libhsakmt1 libdrm-amdgpu1 libdrm2 libelf1 libnuma1
else
  echo "skipped UCX 1.13 and HIP: they come from Debian 12"
fi
