#!/bin/bash
# Usage: costs.sh SWARM
# Holds a recovery to the same cost in a small ring and a large one. The clock is simulated, so the
# figures are exact. See tests/bench/swarm.c for the losses.
set -euo pipefail

swarm=$1
status=0

# at_most LOSS STORE_MS FIGURE=LIMIT...
at_most() {
    local loss=$1 store_ms=$2 workers found limit
    for workers in 8 128; do
        found=$("$swarm" "$workers" "$loss" "$store_ms")
        for limit in "${@:3}"; do
            if ! [[ $found =~ \"${limit%=*}\":\ ([0-9]+) ]] || ((BASH_REMATCH[1] > ${limit#*=})); then
                echo "OVER    $limit: $swarm $workers $loss $store_ms: $found"
                status=1
            fi
        done
    done
}

# Nobody waits for a member that does not pick up, and only the next leader turns to the store.
at_most follower 5 writes=1 reads=0 simulated_ms=15 bytes_per_member=2500
at_most leader 5 writes=2 reads=1 simulated_ms=30 bytes_per_member=4500
# The next leader waits for a spare that it knows of, and nobody races it to a slow store.
at_most leader-with-a-slow-spare 5 writes=2 simulated_ms=700
at_most leader 700 writes=2
# A new leader takes a timeout of 5 s to miss a second member. Only a silent next leader adds a turn.
at_most leader-and-next 5 writes=3 reads=1 simulated_ms=5100
at_most leader-and-silent-next 200 writes=3 simulated_ms=7500 reads=20 bytes_per_member=13000
at_most leaders-node 200 writes=3 simulated_ms=11000 reads=40 bytes_per_member=10000

((status != 0)) || echo "every recovery kept to its cost"
exit "$status"
