#!/usr/bin/env bash
# Starts one unchanged program under the real torchrun, Open MPI, MPICH and Slurm, in a network of its own. Needs root,
# and what `./test.sh launchers` installs.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ ${1:-} == --inside ]] || exec tests/hosts.sh 2 any unshare --uts --pid --fork --kill-child --mount-proc "$0" --inside

program=$PWD/target/debug/examples/all_reduce
torchrun=$PWD/third_party/torch/bin/torchrun
scratch=/run/scratch
mkdir $scratch
hostname node0
printf '127.0.0.1 localhost\n127.0.1.1 node0\n' >$scratch/hosts
mount --bind $scratch/hosts /etc/hosts
export ANYCCL_TIMEOUT=60
# The launchers get an input that never ends. If MPICH's passes the end of its input on to a finished job, it dies of SIGPIPE
# and loses the output.
mkfifo $scratch/input

# usage: check success|failure NAME COUNT PATTERN COMMAND...
# The command has to end in that way before its timeout, and print the pattern at least that many times.
check() {
  local output status=0 outcome
  output=$(timeout 180 "${@:5}" 2>&1 <>$scratch/input) || status=$?
  case $status in 0) outcome=success ;; 124) outcome=hang ;; *) outcome=failure ;; esac
  if [[ $outcome != "$1" || $(grep -o -- "$4" <<<"$output" | wc -l) -lt $3 ]]; then
    printf 'FAILED, with status %s: %s\n%s\n' "$status" "$2" "$output"
    exit 1
  fi
  echo "ok: $2"
}
expect() { check success "$@"; }
expect_failure() { check failure "$@"; }
sum_of() { echo "the sums are [^ ]* $1.0"; }

expect "torchrun" 3 "$(sum_of 3)" "$torchrun" --standalone --no-python --nproc-per-node 3 "$program"

# A restarted job must not use the store entry of its earlier attempt. In the first attempt rank 0 leaves its entry behind.
# In the second it starts last, so the other ranks find the old entry first.
cat >$scratch/flaky <<SCRIPT
#!/bin/sh
case \$TORCHELASTIC_RESTART_COUNT:\$RANK in 0:1) sleep 1 && exit 1 ;; 1:0) sleep 1 ;; esac
exec $program
SCRIPT
chmod +x $scratch/flaky
expect "torchrun with a restart" 3 "$(sum_of 3)" "$torchrun" --standalone --no-python --max-restarts 2 --nproc-per-node 3 $scratch/flaky

cat >$scratch/two_nodes <<SCRIPT
#!/bin/bash
node() { ip netns exec host\$1 $torchrun --no-python --nnodes 2 --node-rank \$1 --nproc-per-node 2 --master-addr 10.77.0.1 $program; }
node 1 & node 0 && wait \$!
SCRIPT
expect "torchrun on two hosts" 4 "$(sum_of 4)" bash $scratch/two_nodes

ompi=(mpiexec.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo)
expect "Open MPI" 3 "$(sum_of 3)" "${ompi[@]}" -n 3 "$program"
expect "MPICH" 3 "$(sum_of 3)" mpiexec.mpich -n 3 "$program"
pod=(env RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=23456)
expect "Open MPI in a Kubeflow pod" 2 "$(sum_of 2)" "${pod[@]}" "${ompi[@]}" -n 2 "$program"
expect "MPICH in a Kubeflow pod" 2 "$(sum_of 2)" "${pod[@]}" mpiexec.mpich -n 2 "$program"
expect_failure "MPICH with -pmi-port is refused" 1 "gives no size" mpiexec.mpich -pmi-port -n 2 "$program"
expect "MPICH with -pmi-port and a size" 2 "$(sum_of 2)" env ANYCCL_WORLD_SIZE=2 mpiexec.mpich -pmi-port -n 2 "$program"
expect "MPICH through a wrapper, two jobs at once" 5 "$(sum_of '[23]')" bash -c \
  "mpiexec.mpich -n 2 sh -c '$program; exit \$?' <&0 & mpiexec.mpich -n 3 sh -c '$program; exit \$?' && wait \$!"
spread=(mpiexec.mpich -launcher fork -hosts "node0:2,localhost:2" -n 4)
expect_failure "MPICH on two hosts is refused without an address" 1 "set MASTER_ADDR" "${spread[@]}" "$program"
expect "MPICH on two hosts" 4 "$(sum_of 4)" "${spread[@]}" -genv ANYCCL_RENDEZVOUS file://$scratch/shared "$program"

export SLURM_CONF=$scratch/slurm.conf
cat >$SLURM_CONF <<CONF
ClusterName=test
SlurmctldHost=node0(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/ctld.pid
SlurmdPidFile=$scratch/d.pid
NodeName=node0 NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
CONF
# Slurm resolves nothing on a host that has only loopback.
ip address add 10.77.0.254/24 dev switch
slurmctld -D >$scratch/slurm.log 2>&1 &
slurmd -D >>$scratch/slurm.log 2>&1 &
timeout 60 sh -c 'until sinfo --noheader --format %T 2>/dev/null | grep -qx idle; do sleep 0.2; done' || { cat $scratch/slurm.log; exit 1; }
expect "Slurm" 4 "$(sum_of 4)" srun --ntasks 4 "$program"
expect "Slurm with the address and port of a larger job" 3 "$(sum_of 3)" srun --ntasks 3 env -u SLURM_STEP_TASKS_PER_NODE "$program"
expect "a Slurm allocation without srun is one rank" 1 "$(sum_of 1)" salloc --ntasks 4 "$program"
expect_failure "Slurm with a stale RANK is refused" 1 "two launchers disagree" "${pod[@]}" srun --ntasks 2 "$program"
expect "Open MPI inside Slurm" 3 "$(sum_of 3)" srun --ntasks 1 "${ompi[@]}" --bind-to none -n 3 "$program"
# Rank 1 of the second step reaches the first step's rank 0, whose own rank 1 has not started yet.
cat >$scratch/two_steps <<SCRIPT
#!/bin/bash
export MASTER_ADDR=127.0.0.1 MASTER_PORT=23457
srun --overlap --ntasks 2 sh -c '[ \$SLURM_PROCID = 0 ] || until [ -e $scratch/go ]; do sleep 0.1; done; exec $program' &
srun --overlap --ntasks 2 sh -c '[ \$SLURM_PROCID = 0 ] || exec $program' 2>&1 | grep "is of another" && touch $scratch/go && wait \$!
SCRIPT
expect "two Slurm steps on one port" 2 "$(sum_of 2)" salloc --ntasks 4 bash $scratch/two_steps
