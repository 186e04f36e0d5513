#!/usr/bin/env bash
# Installs each binding outside the checkout, as a user would, and lints and tests it there. Needs what
# `./test.sh --all` installs. usage: tests/bindings.sh [c] [python] [torch-suite]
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

c_and_go() {
  step "C and C++"
  install_with_cmake
  local made=$scratch/consumer
  cmake -S bindings/c/tests/consumer -B "$made" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
  cmake --build "$made" --parallel 2 >/dev/null
  for backend in shm tcp; do ranks 3 $backend "$made/operations"; done
  ranks 1 auto "$made/bad_input"
  if readelf --dynamic "$made/failures" | grep anyccl; then exit 1; fi
  timeout 120 "$made/failures"
  for backend in nccl shm; do ranks 2 $backend "$made/devices" cuda "$ANYCCL_CUDA_LIBRARY/libcuda.so.1"; done
  if [[ -d third_party/hip ]]; then
    ranks 2 rccl "$made/devices" rocm "$ANYCCL_HIP_LIBRARY/libamdhip64.so"
  else
    echo "NOT RUN: ROCm buffers from C"
  fi

  local library flags
  library=$(dirname "$prefix"/lib*/libanyccl.so)
  nm --dynamic --defined-only "$library/libanyccl.so" | has_lines 4 ncclTunerPlugin_v
  local -x PKG_CONFIG_PATH=$library/pkgconfig LD_LIBRARY_PATH=$library
  read -ra flags < <(pkg-config --cflags --libs anyccl)
  cc bindings/c/examples/all_reduce.c -o "$scratch/from_c" "${flags[@]}"
  c++ -x c++ bindings/c/examples/all_reduce.c -o "$scratch/from_c++" "${flags[@]}"
  for program in from_c from_c++; do ranks 2 auto "$scratch/$program" | has_lines 2 'sum is 2.0'; done

  step "Go"
  local -x PATH=$source/third_party/go/bin:$PATH CC=cc CGO_ENABLED=1 GOCACHE=$source/target/go GOTOOLCHAIN=local
  local -x GOFLAGS=-buildvcs=false GOEXPERIMENT=cgocheck2
  # Go's cache would keep the paths of an earlier run's installation.
  local -x CGO_CFLAGS="-I$prefix/include"
  if gofmt -l bindings/go | grep .; then exit 1; fi
  go -C bindings/go vet ./...
  go -C bindings/go test -v -timeout 5m . | grep -v '^=== '
  go -C bindings/go build -o "$scratch/from_go" ./example
  ranks 2 auto "$scratch/from_go" | has_lines 2 '[0.5 1]'
}

install_wheel() {
  [[ -d $scratch/wheel ]] && return
  step "the wheel"
  build_wheel
  # Two releases of Python take the one wheel. Each sees one framework, and not the other.
  third_party/torch/bin/python -m venv --without-pip --system-site-packages "$scratch/with-torch"
  python3 -m venv --without-pip "$scratch/with-tensorflow"
  echo "$source/third_party/tensorflow" >"$(echo "$scratch"/with-tensorflow/lib/python*/site-packages)/framework.pth"
  "$tools/pip" --quiet --python "$scratch/with-torch" install "$scratch"/wheel/*-abi3-*.whl pytest expecttest
  "$tools/pip" --quiet --python "$scratch/with-tensorflow" install "$scratch"/wheel/*-abi3-*.whl pytest mypy
}

python() {
  install_wheel
  step "Python"
  "$tools/mypy" --strict --cache-dir target/mypy --python-executable third_party/torch/bin/python \
    bindings/python/anyccl
  local pytest=(-m pytest --quiet -ra -p no:cacheprovider) tests=$source/bindings/python/tests
  (cd "$scratch" && with-tensorflow/bin/python "${pytest[@]}" "$tests"/test_[!t]*.py)
  step "PyTorch"
  (cd "$scratch" && with-torch/bin/python "${pytest[@]}" "$tests"/test_torch_*.py)
}

torch_suite() {
  install_wheel
  step "PyTorch's own suite"
  (cd "$scratch" && timeout 900 with-torch/bin/python "$source/bindings/python/tests/torch_suite.py")
}

[[ $# != 0 ]] || set -- c python torch-suite
for part; do
  case $part in
    c) c_and_go ;;
    python) python ;;
    torch-suite) torch_suite ;;
    *) echo "usage: $0 [c] [python] [torch-suite]" >&2 && exit 2 ;;
  esac
done
