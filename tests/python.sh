#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and tests it there. `./test.sh` installs what each part needs.
# usage: tests/python.sh [newest] [older-torch] [torch-suite] [frameworks]
set -euo pipefail
cd "$(dirname "$0")/.."
source=$PWD tools=$PWD/target/tools/bin tests=$PWD/bindings/python/tests
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for library in CUDA HIP NCCL RCCL; do export "ANYCCL_${library}_LIBRARY=$source/target/stand_ins"; done
export PIP_CONSTRAINT=$source/tests/constraints.txt PIP_DISABLE_PIP_VERSION_CHECK=1
# Keeping the bytecode of torch's modules saves seconds at each import. The cache of torch.compile starts empty, since an
# old one would hide a change to the operator.
export PYTHONPYCACHEPREFIX=$source/target/pycache TORCHINDUCTOR_CACHE_DIR=$scratch/inductor
unset PYTHONDONTWRITEBYTECODE
step() { printf '\n== %s\n' "$*"; }

"$tools/maturin" build --quiet --locked --profile dev --out "$scratch/wheel"

# usage: environment NAME PYTHON [FOLDER]...
# Makes a virtual environment that has the wheel, and can import the packages of that Python and those in the folders.
environment() {
  [[ -d $scratch/$1 ]] && return
  "$2" -m venv --without-pip "$scratch/$1"
  { "$2" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; printf '%s\n' "${@:3}"; } \
    >"$(echo "$scratch/$1"/lib/python*/site-packages)/outside.pth"
  "$tools/pip" --quiet --python "$scratch/$1" install "$scratch"/wheel/*-abi3-*.whl pytest expecttest
}
# usage: run ENVIRONMENT ARGUMENT...
run() { (cd "$scratch" && timeout 1200 "$1/bin/python" "${@:2}"); }
pytest=(-m pytest --quiet -ra -p no:cacheprovider --disable-warnings)
# usage: torch_step ENVIRONMENT TITLE
torch_step() {
  local version
  version=$(run "$1" -c 'import torch; print(torch.__version__)')
  step "$2, with torch $version"
}
newest=$source/third_party/python/bin/python

for part in "${@:-newest}"; do
  case $part in
    newest)
      environment newest "$newest"
      torch_step newest Python
      "$tools/mypy" --strict --cache-dir target/mypy --python-executable "$newest" bindings/python/{anyccl,_anyccl_autoload}
      run newest "${pytest[@]}" "$tests" --ignore "$tests/test_frameworks.py"
      ;;
    older-torch)
      # The files without torch are left out by name, so that a new or renamed file runs.
      for name in torch oldest-torch; do
        environment $name "third_party/$name/bin/python"
        torch_step $name "the PyTorch tests"
        run $name "${pytest[@]}" "$tests" --ignore="$tests"/test_{arrays,failures,frameworks,objects,package,requests,spawn}.py
      done
      ;;
    torch-suite)
      environment newest "$newest"
      environment torch third_party/torch/bin/python
      for name in newest torch; do
        torch_step $name "PyTorch's own suite"
        run $name "$tests/torch_suite.py"
        step "the program of tests/gpu.sh, on the CPU"
        run $name "$tests/train_on_gpu.py" --cpu
      done
      ;;
    frameworks)
      step "TensorFlow, Accelerate, Transformers, Lightning and torchft"
      # pytest fails if no test has this name.
      tensorflow_test=test_the_tensorflow_example
      environment tensorflow "$tools/python" "$source/third_party/tensorflow"
      run tensorflow "${pytest[@]}" "$tests/test_frameworks.py::$tensorflow_test"
      environment frameworks "$newest" "$source"/third_party/frameworks/lib/python*/site-packages
      # torchft listens on all addresses, so these tests get a network that has only loopback.
      (cd "$scratch" && unshare --net sh -c 'ip link set lo up && exec "$@"' - \
        timeout 1200 frameworks/bin/python "${pytest[@]}" "$tests/test_frameworks.py" -k "not $tensorflow_test")
      ;;
    *) sed -n '3s/^# //p' "$0" >&2; exit 2 ;;
  esac
done
