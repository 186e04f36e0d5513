#!/usr/bin/env bash
# usage: tests/gpu.sh build        on a machine with Rust: puts the binaries in target/gpu
#        tests/gpu.sh [cuda|rocm]  on a machine with one GPU or several: runs them, and needs no compiler
set -euo pipefail
cd "$(dirname "$0")/.."
out=target/gpu

if [[ ${1:-} == build ]]; then
  mkdir -p $out
  cargo build --locked --release --workspace --bin anyccl --test suite --bench nccl_overhead --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
    while read -r binary; do strip -o "$out/$(basename "${binary%-????????????????}")" "$binary"; done
  strip -o $out/tuner.so target/release/deps/libanyccl_nccl_tuner.so
  megabytes=$(du -sm $out | cut -f1)
  echo "$out has $megabytes MiB"
  exit $((megabytes >= 50))
fi

vendor=${1:-cuda}
[[ $vendor == cuda ]] && library=nccl || library=rccl
[[ -x $out/suite ]] || { echo "run 'tests/gpu.sh build' first, and bring $out here" >&2 && exit 2; }
report=$($out/anyccl doctor) && status=0 || status=$?
echo "$report"
works() { grep -qE "^  $1 +ok" <<<"$report"; }

# With fewer GPUs than ranks, the suite has ranks share them.
SUITE_GPUS=${SUITE_GPUS:-$(sed -n "s/^  $library .*devices: //p" <<<"$report")}
export SUITE_GPUS=${SUITE_GPUS:-1}
skips=()
[[ $vendor == cuda ]] && skips+=(--skip rocm --skip rccl) || skips+=(--skip cuda --skip nccl)
for backend in $library ucx; do
  works "$backend" || { echo "NOT RUN: $backend, for the reason above" && skips+=(--skip "$backend"); }
done
$out/suite --ignored devices:: --test-threads 1 "${skips[@]}" || status=1

if [[ $vendor == cuda ]] && works nccl; then
  # Again with the tuner's plugin, and another algorithm, protocol, channel count or chunk size for every call.
  NCCL_TUNER_PLUGIN=$PWD/$out/tuner.so ANYCCL_TUNE=restless \
    $out/suite --ignored devices:: --test-threads 1 "${skips[@]}" --skip cuda --skip ucx || status=1
  $out/nccl_overhead || status=1
  if ((SUITE_GPUS > 1)); then $out/anyccl run -n 2 -- $out/nccl_overhead || status=1; fi
fi
exit "$status"
