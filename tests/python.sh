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
# Compiling torch's modules once saves seconds at each import. The compiler's own cache would hide a change to the operator.
export PYTHONPYCACHEPREFIX=$source/target/pycache TORCHINDUCTOR_CACHE_DIR=$scratch/inductor
step() { printf '\n== %s\n' "$*"; }

"$tools/maturin" build --quiet --locked --profile dev --out "$scratch/wheel"

# usage: environment NAME PYTHON [FOLDER]...
# Makes one that has the wheel, and sees that Python's packages and those in the folders.
environment() {
  [[ -d $scratch/$1 ]] && return
  "$2" -m venv --without-pip "$scratch/$1"
  { "$2" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' && printf '%s\n' "${@:3}"; } \
    >"$(echo "$scratch/$1"/lib/python*/site-packages)/outside.pth"
  "$tools/pip" --quiet --python "$scratch/$1" install "$scratch"/wheel/*-abi3-*.whl pytest expecttest
}
# usage: run ENVIRONMENT ARGUMENT...
run() { (cd "$scratch" && timeout 1200 "$1/bin/python" "${@:2}"); }
pytest=(-m pytest --quiet -ra -p no:cacheprovider --disable-warnings)
version() { run "$1" -c 'import torch; print("torch", torch.__version__)'; }
newest=$source/third_party/python/bin/python

for part in "${@:-newest}"; do
  case $part in
    newest)
      environment newest "$newest"
      step "Python, with $(version newest)"
      "$tools/mypy" --strict --cache-dir target/mypy --python-executable "$newest" bindings/python/{anyccl,_anyccl_autoload}
      run newest "${pytest[@]}" "$tests" --ignore "$tests/test_frameworks.py"
      ;;
    older-torch)
      for name in torch oldest-torch; do
        environment $name "third_party/$name/bin/python"
        step "$(version $name)"
        run $name "${pytest[@]}" "$tests"/test_torch_*.py
      done
      ;;
    torch-suite)
      environment newest "$newest"
      environment torch third_party/torch/bin/python
      for name in newest torch; do
        step "the suite of $(version $name)"
        run $name "$tests/torch_suite.py"
        step "the program of tests/gpu.sh, on the CPU"
        run $name "$tests/train_on_gpu.py" --cpu
      done
      ;;
    frameworks)
      step "TensorFlow, Accelerate, Transformers and Lightning"
      environment tensorflow "$tools/python" "$source/third_party/tensorflow"
      run tensorflow "${pytest[@]}" "$tests/test_frameworks.py" -k tensorflow
      environment frameworks "$newest" "$source"/third_party/frameworks/lib/python*/site-packages
      run frameworks "${pytest[@]}" "$tests/test_frameworks.py" -k 'not tensorflow'
      ;;
    *) sed -n '3s/^# //p' "$0" >&2 && exit 2 ;;
  esac
done
