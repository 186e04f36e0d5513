#!/usr/bin/env bash
# usage: tests/hosts.sh COUNT RATE COMMAND...
# Runs a command beside COUNT test hosts, which are network namespaces on one switch, and vanish with it. Needs root.
# `ip netns exec hostN` enters host N, from 0. Its eth0 has 10.77.0.(N+1) and fd77::(N+1), and sends and receives at
# RATE each, such as 1gbit, or `any`. Its port on the switch is portN.
set -euo pipefail
[[ ${1:-} == --inside ]] || exec unshare --net --mount -- "$0" --inside "$@"
count=$2 rate=$3
shift 3

mount -t tmpfs hosts /run
ip link set lo up
ip link add switch up type bridge
for ((host = 0; host < count; host++)); do
  ip netns add "host$host"
  ip link add "port$host" type veth peer name eth0 netns "host$host"
  ip link set "port$host" master switch up
  ip -n "host$host" -batch - <<IP
link set lo up
link set eth0 up
address add 10.77.0.$((host + 1))/24 dev eth0
address add fd77::$((host + 1))/64 dev eth0 nodad
IP
  if [[ $rate != any ]]; then
    limit=(root tbf rate "$rate" burst 256kb latency 20ms)
    tc qdisc add dev "port$host" "${limit[@]}"
    tc -n "host$host" qdisc add dev eth0 "${limit[@]}"
  fi
done
exec "$@"
