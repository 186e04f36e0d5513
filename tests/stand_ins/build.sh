#!/usr/bin/env bash
# Builds the stand-in vendor libraries against the real headers. Run prepare_third_party.sh first.
# usage: tests/stand_ins/build.sh [windows]
set -euo pipefail
cd "$(dirname "$0")"
root=$(cd ../.. && pwd)
vendors=$root/third_party out=$root/target/stand_ins
cuda=(-isystem "$vendors/cuda/nvidia/cuda_runtime/include") nccl=(-Iinclude -isystem "$vendors/nccl/nvidia/nccl/include")
ucx=$vendors/ucx/libucx

# usage: build LIBRARY ARGUMENT...
build() {
  [[ -e $out/$1 && ! $(find . "$root/src/device/fold.cu" -type f -newer "$out/$1") ]] && return
  mkdir -p "$(dirname "$out/$1")"
  local compiler=("${CXX:-c++}" -fPIC -pthread -fno-gnu-unique "-Wl,-Bsymbolic,-soname,${1##*/},-rpath,$out")
  [[ $1 != *.dll ]] || compiler=(x86_64-w64-mingw32-g++-posix -static)
  "${compiler[@]}" -std=c++20 -O1 -Wall -Wno-unused-value -shared -o "$out/$1" "${@:2}"
}

if [[ ${1:-} == windows ]]; then
  build windows/nvcuda.dll gpu.cc "${cuda[@]}"
  build windows/nccl.dll nccl.cc "${nccl[@]}" -DRELEASE=23207 "$out/windows/nvcuda.dll" -lws2_32
  build windows/bcryptprimitives.dll process_prng.cc -ladvapi32
  exit
fi

build libcuda.so.1 gpu.cc "${cuda[@]}"
build libnccl.so.2 nccl.cc "${nccl[@]}" -DRELEASE=23207 "$out/libcuda.so.1"
for release in 22304 21205 2604; do
  build nccl-$release/libnccl.so.2 nccl.cc "${nccl[@]}" -DRELEASE=$release "$out/libcuda.so.1"
done
build cuda-aware/libucp_with_cuda.so cuda_aware_ucp.cc -isystem "$ucx/include" "$out/libcuda.so.1" \
  "-Wl,--no-as-needed,-rpath,$ucx/lib" "$ucx/lib/libucp.so.0"
if [[ -d $vendors/hip ]]; then
  build libamdhip64.so gpu.cc -DHIP -isystem "$vendors/hip/usr/include"
  build librccl.so.1 nccl.cc "${nccl[@]}" -DRCCL -DRELEASE=22005 "$out/libamdhip64.so"
fi
