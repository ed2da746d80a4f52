#!/usr/bin/env bash
# Runs `accum-bench run` on two network namespaces of this machine, joined by a slow link.
# Needs root and iproute2. Usage: two_nodes.sh RATE [OPTION...], with a RATE such as 200mbit.
set -euo pipefail
rate=$1
shift

prefix=accum$$
trap 'ip netns delete "$prefix-0"; ip netns delete "$prefix-1"' EXIT
for node in 0 1; do ip netns add "$prefix-$node"; done
ip link add link0 netns "$prefix-0" type veth peer name link1 netns "$prefix-1"
for node in 0 1; do
    ip -n "$prefix-$node" address add "192.0.2.$((node + 1))/24" dev "link$node"
    ip -n "$prefix-$node" link set "link$node" up
    ip -n "$prefix-$node" link set lo up
    tc -n "$prefix-$node" qdisc add dev "link$node" root tbf rate "$rate" burst 64kb latency 400ms
done

# The two nodes share this machine's cores.
export OMP_NUM_THREADS=$(($(nproc) > 1 ? $(nproc) / 2 : 1))
options=(--device cpu --nnodes 2 --master-addr 192.0.2.1)
ip netns exec "$prefix-1" accum-bench run "$@" "${options[@]}" --node-rank 1 &
ip netns exec "$prefix-0" accum-bench run "$@" "${options[@]}" --node-rank 0
wait
