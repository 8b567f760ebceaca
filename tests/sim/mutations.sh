#!/bin/bash
# Takes one rule at a time out of a copy of the protocol, and requires the simulator to notice.
# The arguments are the simulator's object files. `make test-sim-mutations` sets COMPILE and LIBS.
# With ONLY=WORDS, it tries just the mutations whose names have those words.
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
    [[ $what == *"${ONLY:-}"* ]] || return 0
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
    "$scratch/sim" --count 20000 >"$scratch/log" 2>&1 || true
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
mutate "a closed link is taken for a refused dial" suspicion.c \
    'peer->refused ||' 'peer->closed ||'
mutate "a stale heartbeat can win a slot" seating.c \
    'peer->last.epoch == roster->epoch' 'true'
mutate "a replacement's environment is not compared" seating.c \
    'strcmp(standing->environment, roster->environment) == 0' 'true'
mutate "a member's own freeze counts as the silence of others" member.c \
    'gap > 2 * rk_member_interval(member)' 'false'
mutate "a named leader writes without reading" member.c \
    "member->leading && member->view.roster.version[0] == '\\0'" 'false'
mutate "a failed understudy is cast again" member.c \
    '!member->seated && own->failure != REKNIT_OK' 'false'
mutate "a trainer passes a held checkpoint" ledger.c \
    'if (flags & RK_FLAG_HOLD) {' 'if (false) {'
mutate "no checkpoint is due when the ring has shrunk" ledger.c \
    'advice->hold || save || shrunk' 'advice->hold || save'
mutate "no checkpoint is due for a hand-over" ledger.c \
    'advice->hold || save || shrunk' 'shrunk'
mutate "an understudy waits on after the job's end" ledger.c \
    'way == RK_ROUTE_WAIT && ledger->job_finished' 'false'
mutate "a founder of a resumed job starts from zero" ledger.c \
    '!roster->rollback.from_disk && roster->rollback.epoch <= 1' 'true'
mutate "a plan changes who is active between checkpoints" plan.c \
    'held->done == p->plan->cut && !held->holding' 'false'
mutate "a retiring member's old state passes for the newest" plan.c \
    'if (may_be_stale(&p)) {' 'if (false) {'
mutate "a hold ends before all have reached it" succession.c \
    'peer && peer->last.standing.held_epoch != roster->epoch' \
    'peer && slot == 0 && peer->last.standing.held_epoch != roster->epoch'
mutate "members leave before their files are written" succession.c \
    'peer->last.standing.saving == RK_SAVING;' 'false; saved = true; continue;'
mutate "a member leaves with the only copy of some state" succession.c \
    '(saved || is_dispensable(member, slot))' 'true'
mutate "a paused ring lets go of members that it needs" succession.c \
    'outcome == RK_PLAN_MADE' 'true'
mutate "the ring holds while the store is down" succession.c \
    'advice->hold &= ' 'can_save &= '
mutate "an understudy stays when the notice is withdrawn" succession.c \
    '(holder && !rk_peer_has_notice(holder) && member->leadership.listed)' 'false'
mutate "a job shrinks below its minimum" seating.c \
    '< next->policy.min_workers' '< 1'
mutate "a tainted pod never fills a slot" seating.c \
    'added + choose(member, wanted, could_train, chosen)' 'added'
mutate "a job resumes from another job's checkpoint" ladder.c \
    'survey->newest.position > 0 && !is_this_jobs(member, survey)' 'false'
mutate "a replay that differs is rolled back for ever" ladder.c \
    'rollback.repeats += diverged != NULL;' ''

exit "$status"
