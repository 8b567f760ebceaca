#!/bin/bash
# Takes one rule at a time out of a copy of the protocol, and requires the simulator to notice.
# The arguments are the simulator's object files. `make test-sim-mutations` sets COMPILE and LIBS.
set -euo pipefail

objects=("$@")
read -ra compile <<<"${COMPILE:?}"
read -ra libraries <<<"$LIBS"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
status=0

# mutate WHAT FILE OLD NEW
mutate() {
    local what=$1 file=$2 old=$3 new=$4 source object others=()
    source=$(<"sidecar/protocol/$file")
    if [[ $source != *"$old"* || $source == *"$old"*"$old"* ]]; then
        echo "STALE   $what: $file must have exactly one \"$old\""
        status=1
        return
    fi
    printf '%s\n' "${source%%"$old"*}$new${source#*"$old"}" >"$scratch/$file"
    for object in "${objects[@]}"; do
        [[ $object == */protocol/"${file%.c}.o" ]] || others+=("$object")
    done
    "${compile[@]}" "$scratch/$file" "${others[@]}" -Wl,--as-needed "${libraries[@]}" \
        -o "$scratch/sim"
    "$scratch/sim" --count 10000 >"$scratch/log" 2>&1 || true
    if grep -q '^seed [0-9]* failed' "$scratch/log"; then
        echo "caught  $what"
        echo "        $(grep -o '^seed [0-9]*' "$scratch/log"):" \
            "$(sed -n '1s/.*\(VIOLATION\|reknit:\) //p' "$scratch/log")"
    else
        echo "MISSED  $what"
        status=1
    fi
}

mutate "load does not wait for a staged checkpoint" ledger.c \
    'if (held->staged) {' 'if (false) {'
mutate "a newcomer counts as a founder" ledger.c \
    'roster->slots[seat].since_epoch == 1' 'true'
mutate "a plan never commits a staged checkpoint" ledger.c \
    'commit_if_chosen(ledger, view->plan.checkpoint)' 'false'
mutate "the newest result may be evicted" ledger.c \
    'held->oldest_result + 1 >= held->done' 'held->oldest_result >= held->done'
mutate "the plan takes the lowest position" plan.c \
    'held->done > p.furthest->done' 'held->done < p.furthest->done'
mutate "lost replicas are not made again" plan.c \
    '1 + rk_placement_holders(p->roster, owner, wanted + 1)' '1'
mutate "an epoch is planned after finalize" leader.c \
    ' || peer->last.standing.finalized' ''
mutate "a new leader does not call those who cannot find it" leader.c \
    'if (!astray) {' 'if (true) {'
mutate "a minority leader does not wait" suspicion.c \
    'MINORITY_WAIT_TIMEOUTS = 2' 'MINORITY_WAIT_TIMEOUTS = 0'
mutate "a stale heartbeat can win a slot" seating.c \
    'peer->last.epoch == roster->epoch' 'true'
mutate "a replacement's environment is not compared" seating.c \
    'strcmp(standing->environment, roster->environment) == 0' 'true'
mutate "a member's own freeze counts as the silence of others" member.c \
    'gap > 2 * rk_member_interval(member)' 'false'

exit "$status"
