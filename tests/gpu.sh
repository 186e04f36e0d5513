#!/usr/bin/env bash
# usage: tests/gpu.sh build                                       where there is Rust: puts all that a run needs in target/gpu
#        tests/gpu.sh [cuda|rocm] [--full] [--list] [FILTER]...   where there is a GPU: needs no compiler and no network
# The default is a selection of the steps. Filters choose instead those whose names contain one of them. Either way the
# run ends within 8 minutes. --full lifts that limit, and with no filter runs every step. --list only names the steps.
# PYTHON names the Python that has torch. The status is 0 if every step passed, 1 if one failed or was cut off or there is
# no GPU or no NCCL, 2 for a wrong command, and 3 if none failed but some could not run.
set -euo pipefail
cd "$(dirname "$0")/.."
out=$PWD/target/gpu python=${PYTHON:-python3} training=$PWD/bindings/python/tests/train_on_gpu.py
stop() { echo "$2" >&2 && exit "$1"; }

# usage: keep KIND NAME FILE
# Takes a target's executable from cargo's messages.
keep() { strip -o "$out/$3" "$(grep -F "\"kind\":[\"$1\"]" <<<"$messages" | sed -n "/\"name\":\"$2\"/s/.*\"executable\":\"\([^\"]*\)\".*/\1/p")"; }

if [[ $* == build ]]; then
  PATH=$PWD/target/tools/bin:$PATH
  if ! command -v maturin >/dev/null; then
    python3 -m venv target/tools
    pip install --quiet --disable-pip-version-check --constraint tests/constraints.txt maturin
  fi
  rm -rf "$out"
  mkdir -p "$out"
  options=(--locked --release --package anyccl --package anyccl-cli --message-format json-render-diagnostics)
  messages=$(cargo test --no-run "${options[@]}" --lib --test suite && cargo build "${options[@]}" --bin anyccl --bench nccl_overhead)
  keep lib anyccl unit
  keep test suite suite
  keep bin anyccl anyccl
  keep bench nccl_overhead nccl_overhead
  strip -o "$out/tuner.so" "${CARGO_TARGET_DIR:-target}/release/deps/libanyccl_nccl_tuner.so"
  maturin build --quiet --locked --release --strip --out "$out"
  kibibytes=$(du -sk --apparent-size "$out" | cut -f1)
  echo "target/gpu has $((kibibytes / 1024)).$((kibibytes % 1024 * 10 / 1024)) MiB"
  ((kibibytes < 50 * 1024)) || stop 1 "FAILED: it has to stay under 50 MiB"
  exit
fi

vendor=cuda library=nccl is_full='' only_list='' filters=()
for word; do
  case $word in
    cuda) vendor=cuda library=nccl ;;
    rocm) vendor=rocm library=rccl ;;
    --full) is_full=yes ;;
    --list) only_list=yes ;;
    -* | build | '') stop 2 "$(sed -n '2,7s/^# //p' tests/gpu.sh)" ;;
    *) filters+=("$word") ;;
  esac
done
wheels=("$out"/anyccl-*.whl)
for file in "$out"/{unit,suite,anyccl,nccl_overhead,tuner.so} "${wheels[0]}"; do
  [[ -e $file ]] || stop 2 "there is no $file; run 'tests/gpu.sh build' first, and bring target/gpu here"
done

# Every step, in the order to run them.
tests_of() { "$out/$1" --list --ignored "${@:2}" | sed -n 's/: test$//p'; }
all_steps() {
  echo doctor
  if [[ $vendor == cuda ]]; then
    tests_of unit kernels::tests::on_a_device
    tests_of suite devices:: --skip rocm --skip rccl
    # Again with the tuner's plugin, and another algorithm, protocol, channel count or chunk size for every call.
    tests_of suite devices:: --skip rocm --skip rccl --skip cuda --skip ucx | sed 's/^/tuned::/'
  else
    tests_of suite devices:: --skip cuda --skip nccl
  fi
  { "$python" "$training" --list 2>/dev/null || echo all; } | sed 's/^/torch::/'
  [[ $vendor != cuda ]] || printf 'overhead::%s\n' one_rank two_ranks
}
mapfile -t all < <(all_steps)

# Ranks that share a GPU take turns on it, so a call costs milliseconds, and each job needs seconds to start. The default
# therefore has two ranks wherever two will do, and one case of each kind of failure.
if ((${#filters[@]})); then
  patterns=("${filters[@]}")
elif [[ $is_full ]]; then
  patterns=('')
else
  patterns=(
    doctor 'torch::*'
    "devices::conformance::*_$library::ranks_2*"
    "devices::calls_can_be_captured*_$library"
    "devices::a_warm_call_allocates_nothing::*_$library"
    "devices::a_killed_or_stopped_rank_is_named::*_$library::*_true"
    "devices::a_rank_that_aborts_or_leaves_ends_the_call::*_$library::*_true"
    "devices::groups::survivors_shrink_grow_and_go_on_with_their_devices::*_$library"
  )
  [[ $vendor == cuda ]] || patterns+=('devices::conformance::*_tcp_rocm::ranks_2*')
  [[ $vendor == rocm ]] || patterns+=(
    'device::kernels::*' 'overhead::*'
    'devices::conformance::*_shm_cuda::ranks_2*'
    'devices::compression::*_hybrid_cuda'
    'devices::calls_are_ordered_with_the_stream::*_nccl'
    'devices::mismatches::*::case_1_nccl::*_type_*'
    'devices::dropping_nccl_waits*_true'
    devices::nccl_scales_every_element_on_one_rank
    'devices::nccl_synchronize_has_a_deadline::*_false'
    'tuned::devices::conformance::*_nccl::ranks_2*'
  )
fi
# A filter is plain text, and the default's patterns are globs.
# shellcheck disable=SC2053
matches() { if ((${#filters[@]})) || [[ $is_full ]]; then [[ $1 == *"$2"* ]]; else [[ $1 == $2 ]]; fi; }
steps=()
declare -A used=()
for name in "${all[@]}"; do
  is_chosen=''
  for index in "${!patterns[@]}"; do
    if matches "$name" "${patterns[index]}"; then is_chosen=yes used[$index]=yes; fi
  done
  [[ ! $is_chosen ]] || steps+=("$name")
done
for index in "${!patterns[@]}"; do
  [[ ${used[$index]:-} ]] || stop 2 "no step matches '${patterns[index]}'; 'tests/gpu.sh $vendor --full --list' names them"
done
[[ ! $only_list ]] || { printf '%s\n' "${steps[@]}" && exit; }

scratch=$(mktemp -d) running=''
trap '[[ ! $running ]] || { kill "$running" && wait "$running"; } || true; rm -rf "$scratch"' EXIT
trap 'exit 1' INT TERM HUP

# usage: within SECONDS COMMAND...
# Its output goes to $scratch/log. `timeout` ends the command's whole process group. With its 5 seconds of grace, the last
# step is over before 480.
within() {
  local seconds=$1 left=$((470 - SECONDS)) status=0
  if [[ $is_full ]]; then seconds=$((4 * seconds)); elif ((left < seconds)); then seconds=$left; fi
  ((seconds > 0)) || { echo "the 8 minutes were over before it began" >"$scratch/log" && return 124; }
  timeout --kill-after 5 "$seconds" "${@:2}" >"$scratch/log" 2>&1 </dev/null &
  running=$!
  wait "$running" || status=$?
  running=''
  return $status
}

# Ranks with different values of NCCL_HOSTID may share a GPU. They then talk over sockets, which have to stay on this
# host, and must not look for an NVLink fabric between them.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_MNNVL_ENABLE=0 UCX_NET_DEVICES=lo
# This is how our programs find the NCCL and NVRTC that pip has put beside that Python's torch.
if prefix=$("$python" -c 'import sys; print(sys.prefix)' 2>/dev/null); then export VIRTUAL_ENV=$prefix; fi
# Torch may have been installed with no bytecode, and each rank would then spend ten seconds compiling it.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$scratch/bytecode}

began=$SECONDS doctors_status=0
within 60 "$out/anyccl" doctor || doctors_status=$?
report=$(<"$scratch/log") doctors_seconds=$((SECONDS - began))
echo "$report"
gpus=$(sed -n "s/^  $library  *ok .*devices: \([0-9]*\).*/\1/p" <<<"$report")
((${gpus:-0} > 0)) || stop 1 "FAILED: this needs a GPU and ${library^^}; the report above says what is missing"
# With fewer GPUs than ranks, the suite has ranks share them.
export SUITE_GPUS=${SUITE_GPUS:-$gpus}

CANNOT_RUN=77
cannot_run() { echo "$1" >"$scratch/log" && return $CANNOT_RUN; }
run_step() {
  case $1 in
    doctor) : >"$scratch/log" && return "$doctors_status" ;;
    device::*) within 60 "$out/unit" --ignored --exact "$1" ;;
    tuned::*) within 60 env NCCL_TUNER_PLUGIN="$out/tuner.so" ANYCCL_TUNE=restless "$out/suite" --ignored --exact "${1#*::}" ;;
    devices::*)
      if [[ $1 == *ucx* ]] && ! grep -qE '^  ucx +ok' <<<"$report"; then cannot_run "there is no UCX" || return; fi
      within 60 "$out/suite" --ignored --exact "$1"
      ;;
    torch::all) cannot_run "$python cannot start ${training##*/}" ;;
    torch::*)
      [[ -d $scratch/site ]] || within 20 "$python" -m zipfile --extract "${wheels[0]}" "$scratch/site" || return
      within 75 env PYTHONPATH="$scratch/site${PYTHONPATH:+:$PYTHONPATH}" "$python" "$training" "${1#*::}"
      ;;
    overhead::one_rank) within 30 "$out/nccl_overhead" ;;
    overhead::two_ranks)
      # shellcheck disable=SC2016 # Each rank's own shell expands it.
      local sharing=(sh -c 'NCCL_HOSTID=rank-$RANK ANYCCL_DEVICE=cuda:0 exec "$0"')
      ((SUITE_GPUS == 1)) || sharing=()
      within 90 "$out/anyccl" run -n 2 -- "${sharing[@]}" "$out/nccl_overhead"
      ;;
    *) echo "this script does not know how to run it" >"$scratch/log" && return 1 ;;
  esac
}

echo
passed=0 failed=() not_run=()
for name in "${steps[@]}"; do
  began=$SECONDS status=0
  run_step "$name" || status=$?
  [[ $name == doctor ]] && seconds=$doctors_seconds || seconds=$((SECONDS - began))
  case $status in
    0) verdict=ok passed=$((passed + 1)) ;;
    "$CANNOT_RUN") verdict='NOT RUN' not_run+=("$name") ;;
    124) verdict='CUT OFF' failed+=("$name") ;;
    *) verdict=FAILED failed+=("$name") ;;
  esac
  printf '%-7s %3d s  %s\n' "$verdict" "$seconds" "$name"
  # A Rust test that passes has nothing more to say.
  [[ $status == 0 && $name == *device*::* ]] || sed 's/^/               /' "$scratch/log"
done

echo
for name in "${not_run[@]}"; do echo "NOT RUN: $name"; done
for name in "${failed[@]}"; do echo "FAILED: $name"; done
echo "$passed passed, ${#failed[@]} failed, ${#not_run[@]} not run, in $SECONDS s"
((${#failed[@]} == 0)) || exit 1
((${#not_run[@]} == 0)) || exit 3
