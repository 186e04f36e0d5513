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

