#!/usr/bin/env bash
# Installs the C library outside the checkout, as a user would, and lints and tests the C, C++ and Go bindings there.
# `./test.sh bindings` installs what this needs.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/as_a_user.sh
. tests/as_a_user.sh
for library in CUDA HIP NCCL RCCL; do export "ANYCCL_${library}_LIBRARY=$source/target/stand_ins"; done

# usage: ranks N BACKEND PROGRAM...
ranks() {
  ANYCCL_BACKEND=$2 timeout 120 "$source/target/debug/anyccl" run -n "$1" -- "${@:3}"
  echo "ok: $(basename "$3") on $2"
}

step "C and C++"
install_with_cmake
made=$scratch/consumer
cmake -S bindings/c/tests/consumer -B "$made" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build "$made" --parallel 2 >/dev/null
for backend in shm tcp; do ranks 3 $backend "$made/operations"; done
ranks 1 auto "$made/bad_input"
# This program links the static library.
needed=$(readelf --dynamic "$made/failures" | grep NEEDED)
has_lines 0 anyccl <<<"$needed"
timeout 120 "$made/failures"
for backend in nccl shm; do ranks 2 $backend "$made/devices" cuda "$ANYCCL_CUDA_LIBRARY/libcuda.so.1"; done
if [[ -d third_party/hip ]]; then
  ranks 2 rccl "$made/devices" rocm "$ANYCCL_HIP_LIBRARY/libamdhip64.so"
else
  echo "NOT RUN: ROCm buffers from C"
fi

library=$(dirname "$prefix"/lib*/libanyccl.so)
nm --dynamic --defined-only "$library/libanyccl.so" | has_lines 4 ncclTunerPlugin_v
export PKG_CONFIG_PATH=$library/pkgconfig LD_LIBRARY_PATH=$library
flags_line=$(pkg-config --cflags --libs anyccl)
read -ra flags <<<"$flags_line"
cc bindings/c/examples/all_reduce.c -o "$scratch/from_c" "${flags[@]}"
c++ -x c++ bindings/c/examples/all_reduce.c -o "$scratch/from_c++" "${flags[@]}"
for program in from_c from_c++; do ranks 2 auto "$scratch/$program" | has_lines 2 'sum is 2.0'; done

step "Go"
export PATH=$source/third_party/go/bin:$PATH CC=cc CGO_ENABLED=1 GOCACHE=$source/target/go GOTOOLCHAIN=local
export GOFLAGS=-buildvcs=false GOEXPERIMENT=cgocheck2
# Go's cache would keep the paths of an earlier run's installation.
export CGO_CFLAGS="-I$prefix/include"
unformatted=$(gofmt -l bindings/go)
[[ ! $unformatted ]] || { echo "FAILED: gofmt would change $unformatted"; exit 1; }
go -C bindings/go vet ./...
go -C bindings/go test -v -timeout 5m . | tee "$scratch/go.log" | grep -v '^=== '
# Go succeeds when it finds no test.
grep -q '^--- PASS' "$scratch/go.log" || { echo "FAILED: no Go test ran"; exit 1; }
go -C bindings/go build -o "$scratch/from_go" ./example
ranks 2 auto "$scratch/from_go" | has_lines 2 '[0.5 1]'
