#!/usr/bin/env bash
# usage: [ROUND_TRIP_MS=20] tests/hosts.sh COUNT RATE COMMAND...
# Runs a command beside COUNT test hosts, which are network namespaces on one switch, and vanish with it. Needs root.
# `ip netns exec hostN` enters host N, from 0. Its eth0 has 10.77.0.(N+1) and fd77::(N+1), and sends and receives at
# RATE each, such as 1gbit, or `any`. Its port on the switch is portN.
# With ROUND_TRIP_MS, the switch is delay_line.cc, which needs g++ and /dev/net/tun. It carries only IPv4 and has no
# ports, and RATE limits only what a host sends.
set -euo pipefail
[[ ${1:-} == --inside ]] || exec unshare --net --mount -- "$0" --inside "$@"
count=$2 rate=$3
shift 3

# usage: plug_into_bridge HOST
plug_into_bridge() {
  ip link add "port$1" type veth peer name eth0 netns "host$1"
  ip link set "port$1" master switch up
  ip -n "host$1" address add "fd77::$(($1 + 1))/64" dev eth0 nodad
  if [[ $rate != any ]]; then
    local limit=(root tbf rate "$rate" burst 256kb latency 20ms)
    tc qdisc add dev "port$1" "${limit[@]}"
    tc -n "host$1" qdisc add dev eth0 "${limit[@]}"
  fi
}

start_delay_line() {
  local source program
  source=$(dirname "$0")/delay_line.cc program=$(dirname "$0")/../target/delay_line
  if [[ ! $program -nt $source ]]; then
    mkdir -p "${program%/*}"
    # Several tests may build it at once, so each renames a file of its own.
    g++ -std=c++17 -O2 "$source" -o "$program.$$" && mv "$program.$$" "$program"
  fi
  # The command will replace this shell, so the delay line ends with the command.
  setpriv --pdeathsig KILL "$program" "$count" "$ROUND_TRIP_MS" >&2 &
  until ip link show "line$((count - 1))" &>/dev/null; do
    kill -0 $!
    sleep 0.05
  done
}

# usage: plug_into_delay_line HOST
plug_into_delay_line() {
  # Large packets keep the delay line's own cost small.
  ip link set "line$1" netns "host$1" name eth0 mtu 32000 txqueuelen 10000
  [[ $rate == any ]] || tc -n "host$1" qdisc add dev eth0 root tbf rate "$rate" burst 256kb latency 200ms
}

mount -t tmpfs hosts /run
ip link set lo up
if [[ ${ROUND_TRIP_MS:-} ]]; then start_delay_line; else ip link add switch up type bridge; fi
for ((host = 0; host < count; host++)); do
  ip netns add "host$host"
  if [[ ${ROUND_TRIP_MS:-} ]]; then plug_into_delay_line $host; else plug_into_bridge $host; fi
  ip -n "host$host" -batch - <<IP
link set lo up
link set eth0 up
address add 10.77.0.$((host + 1))/24 dev eth0
IP
done
exec "$@"
