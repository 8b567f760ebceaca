#!/bin/bash
# Takes one rule at a time out of a copy of the protocol, and requires the simulator to notice.
# The arguments are the simulator's object files. `make test-sim-mutations` sets COMPILE, LIBS,
# SEEDS and SIM, the unchanged simulator. That must pass the seed on which a mutation fails.
# With ONLY=WORDS, it tries just the mutations whose names have those words.
set -euo pipefail

objects=("$@")
read -ra compile <<<"${COMPILE:?}"
read -ra libraries <<<"$LIBS"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
: "${SEEDS:?}" "${SIM:?}"
status=0

# mutate WHAT FILE OLD NEW
mutate() {
    local what=$1 file=$2 old=$3 new=$4 source object seed others=()
    [[ $what == *"${ONLY:-}"* ]] || return 0
    source=$(<"sidecar/protocol/$file")
    if [[ $source != *"$old"* || $source == *"$old"*"$old"* ]]; then
        echo "STALE   $what: $file must have exactly one \"$old\""
        status=1
        return
    fi
    printf '%s\n' "${source%%"$old"*}$new${source#*"$old"}" >"$scratch/mutant.c"
    for object in "${objects[@]}"; do
        [[ $object == */protocol/"${file%.c}.o" ]] || others+=("$object")
    done
    "${compile[@]}" "$scratch/mutant.c" "${others[@]}" -Wl,--as-needed "${libraries[@]}" \
        -o "$scratch/sim"
    "$scratch/sim" --count "$SEEDS" >"$scratch/log" 2>&1 || true
    seed=$(sed -n 's/^seed \([0-9]*\) failed.*/\1/p' "$scratch/log")
    if [[ $seed ]] && "$SIM" --seed "$seed" --count 1 >/dev/null; then
        echo "caught  $what"
        echo "        seed $seed:" \
            "$(sed -n '1s/.*\(VIOLATION\|reknit:\) //p' "$scratch/log")"
    else
        echo "MISSED  $what"
        status=1
    fi
}

mutate "load does not wait for a staged checkpoint" recovery/recovery.c \
    'if (held->staged) {' 'if (false) {'
mutate "NCCL: a rank trusts its own success" nccl_vote.c \
    'if (all->not_yet) {' 'if (voter->vote.not_yet) {'
mutate "NCCL: calls complete together though the offers differ" nccl_vote.c \
    '(all->offer & all->offer_inverted) != 0' 'false'
mutate "NCCL: those who have launched wait for one without a communicator" nccl_vote.c \
    'if (all->needs_communicator) {' 'if (all->needs_communicator && !all->not_yet) {'
mutate "NCCL: a resident call waits for a first vote" nccl_vote.c \
    'resident && voter->has_communicator;' 'false;'
mutate "a newcomer counts as a founder" recovery/recovery.c \
    'roster->slots[seat].since_epoch == 1' 'true'
mutate "a plan never commits a staged checkpoint" recovery/recovery.c \
    'commit_if_chosen(recovery, view->plan.checkpoint)' 'false'
mutate "the newest result may be evicted" recovery/recovery.c \
    'held->oldest_result + 1 >= held->done' 'held->oldest_result >= held->done'
mutate "the plan takes the lowest position" recovery/plan.c \
    'a->done > b->done' 'a->done < b->done'
mutate "lost replicas are not made again" recovery/plan.c \
    '1 + rk_placement_holders(p->roster, owner, wanted + 1)' '1'
mutate "an epoch is planned after finalize" membership/leader.c \
    ' || peer->last.status.finalized' ''
mutate "a new leader does not call those who cannot find it" membership/leader.c \
    'if (!unreached) {' 'if (true) {'
mutate "a delta's outcome is not checked" membership/control_codec.c \
    'rk_roster_hash_seats(roster) == delta->hash' 'true'
mutate "a member that a delta has failed is not sent the whole roster" membership/leader.c \
    'bool missed = ' 'bool missed = false && '
mutate "a minority leader does not wait" membership/failure_detector.c \
    'MINORITY_WAIT_TIMEOUTS = 2' 'MINORITY_WAIT_TIMEOUTS = 0'
mutate "a closed link is taken for a refused dial" membership/failure_detector.c \
    'if (peer->refused) {' 'if (peer->closed) {'
mutate "a stale heartbeat can win a slot" membership/slot_assignment.c \
    'peer->last.epoch == roster->epoch' 'true'
mutate "a replacement's environment is not compared" membership/slot_assignment.c \
    'strcmp(status->environment, roster->environment) == 0' 'true'
mutate "a member's own freeze counts as the silence of others" membership/member.c \
    'gap > 2 * rk_member_interval(member)' 'false'
mutate "a named leader writes without reading" membership/member.c \
    "member->leading && member->view.roster.version[0] == '\\0'" 'false'
mutate "a failed understudy is assigned again" membership/member.c \
    '!member->seated && own->failure != REKNIT_OK' 'false'
mutate "a trainer passes a held checkpoint" recovery/recovery.c \
    'if (flags & RK_FLAG_HOLD) {' 'if (false) {'
mutate "no checkpoint is due when the ring has shrunk" recovery/recovery.c \
    'hints->hold || save || shrunk' 'hints->hold || save'
mutate "no checkpoint is due for a hand-over" recovery/recovery.c \
    'hints->hold || save || shrunk' 'shrunk'
mutate "an understudy waits on after the job's end" recovery/recovery.c \
    'way == RK_ROUTE_WAIT && recovery->job_finished' 'false'
mutate "a founder of a resumed job starts from zero" recovery/recovery.c \
    '!roster->rollback.from_disk && roster->rollback.epoch <= 1' 'true'
mutate "a plan changes who is active between checkpoints" recovery/plan.c \
    'held->done == p->plan->cut && !held->holding' 'false'
mutate "a retiring member's old state passes for the newest" recovery/plan.c \
    'if (may_be_stale(&p)) {' 'if (false) {'
mutate "a hold ends before all have reached it" membership/handover.c \
    'peer && peer->last.status.held_epoch != roster->epoch' \
    'peer && slot == 0 && peer->last.status.held_epoch != roster->epoch'
mutate "members leave before their files are written" membership/handover.c \
    'peer->last.status.saving == RK_SAVING;' 'false; saved = true; continue;'
mutate "a member leaves with the only copy of some state" membership/handover.c \
    '(saved || is_dispensable(member, slot))' 'true'
mutate "a paused ring lets go of members that it needs" membership/handover.c \
    'outcome == RK_PLAN_MADE && keeps_checkpoint' 'true || outcome || keeps_checkpoint'
mutate "the ring holds while the store is down" membership/handover.c \
    'hints->hold &= ' 'can_save &= '
mutate "an understudy stays when the notice is withdrawn" membership/handover.c \
    '(holder && !rk_peer_has_notice(holder) && member->leadership.listed)' 'false'
mutate "a job shrinks below its minimum" membership/slot_assignment.c \
    '< next->policy.min_workers' '< 1'
mutate "a tainted pod never fills a slot" membership/slot_assignment.c \
    'added + choose(member, wanted, could_train, chosen)' 'added'
mutate "a job resumes from another job's checkpoint" membership/rollback.c \
    'scan->newest.position > 0 && !fits_this_job(member, scan)' 'false'
mutate "a new job is given an earlier one's set-up" membership/rollback.c \
    'if (!scan->of_this_job || last->generation == 0 ||' 'if (!scan->of_this_job ||'
mutate "rollbacks that make no progress never end" membership/rollback.c \
    'rollback.count = earlier + 1;' ''
mutate "a replay that differs is rolled back again and again" membership/rollback.c \
    'rollback.repeats += diverged != NULL;' ''
mutate "a trainer borrows while its predecessor's call can complete" recovery/recovery.c \
    'held->boundary && (recovery->mode != RK_LIVE || recovery->in_flight)' 'false'
mutate "a hand-over ends the trainer that has live state" recovery/recovery.c \
    '!= RK_ROLE_RETIRING || recovery->held.boundary' '!= RK_ROLE_RETIRING'
mutate "a retiring member goes before its state is borrowed" membership/handover.c \
    'state_stays(member, true)' 'true'
mutate "a trainer lends while it computes" recovery/live_state.c \
    'cursor->waited_at == position && cursor->position == position' 'cursor->waited_at != 0'
mutate "a borrower that finds no lender waits for ever" membership/rollback.c \
    '|| any_found_no_lender(member)' ''
mutate "a job rolls back to a boundary that has no image" recovery/plan.c \
    'held && stays ? held->image : 0' 'held && stays ? held->checkpoint : 0'
mutate "a member is evicted with the only copy of some state" membership/failure_detector.c \
    'rest_can_recover || is_known_dead(member, peer)' 'true || is_known_dead(member, peer)'
mutate "a refused dial is taken for proof of death" membership/failure_detector.c \
    'peer->refused && member->leadership.listed && !peer->listed' 'peer->refused'
mutate "local parts do not count as state that must be kept" membership/copies.c \
    'rk_slot_set_equal(&needed, &held)' 'true'
mutate "a trainer is restarted in place for ever" recovery/restart.c \
    'policy->deaths[local].count < MOST_DEATHS' 'true'
mutate "a crashing member leaves before it has passed its state on" recovery/restart.c \
    'recovery->role != RK_ROLE_RETIRING;' 'true;'
mutate "a crash loop fails the job while another pod could do better" membership/setbacks.c \
    'MOST_CONTAINERS = 3' 'MOST_CONTAINERS = 1'
mutate "crash loops in one pod after another never end" membership/setbacks.c \
    'strcmp(setbacks->crashed.pod_uid, peer->last.identity.pod_uid) != 0' \
    '(setbacks->crash_loops = 0)'
mutate "a crashing member is evicted with the only copy of some state" membership/setbacks.c \
    'rk_can_recover_without_seat(member, slot)' 'true'
mutate "a slot loses pods without end" membership/setbacks.c \
    '++next->slots[slot].losses >= MOST_LOSSES' 'false'
mutate "a hung trainer is waited for" membership/stall.c \
    'config->stall_timeout_ms == 0' 'true'
mutate "the time for a hang does not double" recovery/restart.c \
    'deaths->hangs += hung;' '(void)hung;'
mutate "a replay counts as a hang" membership/stall.c \
    'sum->catching_up ?' 'false ?'
mutate "a failure after finalize is not recorded" membership/member.c \
    'proposal->failure = REKNIT_FAILED;' ''
mutate "a set-up that differs is never run again" recovery/recovery.c \
    'if (rollback->new_setup) {' 'if (false) {'
mutate "a second set-up goes on from uneven places" recovery/plan.c \
    'uneven || (held' '(uneven && false) || (held'
mutate "a paused ring with notices saves nothing" membership/notices.c \
    '!safe && member->view.roster.policy.has_checkpoint_dir' 'false'
mutate "a notice's only copy is not passed on to a spare" membership/notices.c \
    'peer->last.progress.checkpoint > 0 &&' 'false &&'
mutate "a trainer that computes is asked for the state to save" recovery/rescue.c \
    'cursor->position == cursor->waited_at;' 'cursor->waited_at != 0;'
mutate "trainers that wait for a message are not saved" recovery/rescue.c \
    'cursor->waited_at != 0 && !recovery->cannot_save_at_message' 'false'
mutate "trainers that wait in a boundary are not saved" recovery/rescue.c \
    'return !recovery->cannot_save_boundary' 'return !recovery->held.staged && !recovery->cannot_save_boundary'
mutate "a trainer that repeats a saved step counts as a lender" recovery/recovery.c \
    'if (!cursor->repeats_saved_step) {' 'if (true) {'
mutate "a rollback counts on an image from inside a step" recovery/recovery.c \
    'if (recovery->cursors[0].repeats_saved_step) {' 'if (false) {'
mutate "a saved step that cannot be repeated is loaded again" membership/rollback.c \
    '&last.inherited)->position--;' '&last.inherited)->position += 0;'
mutate "a member with a notice and no trainer leaves with the only copy" recovery/rescue.c \
    'recovery->hints.rescue.may_leave' 'true'
mutate "each change of a hand-over seat interrupts the ring" membership/decision.c \
    '!disturbed && may_amend(member)' 'false && may_amend(member)'
mutate "an amended epoch is planned again without those who left" membership/leader.c \
    'member->view.roster.amendment == 0 ?' 'true ?'

# The checkpoint round.
mutate "round: the chief is slot 0, even if that is absent" recovery/checkpoint_round.c \
    '(int)rk_slot_set_lowest(&recovery->contributors) ==' '0 =='
mutate "round: every member decides when to save" recovery/checkpoint_round.c \
    ' && rk_round_is_chief(recovery);' ';'
mutate "round: a job with no checkpoint-dir saves" recovery/checkpoint_round.c \
    'roster->policy.has_checkpoint_dir' 'roster'
mutate "round: a checkpoint is due in the set-up" recovery/checkpoint_round.c \
    ' && recovery->held.setup_ended' ''
mutate "round: a full checkpoint gets an image" recovery/checkpoint_round.c \
    'requests.image && rk_signature_is_boundary(signature)' 'requests.image'
mutate "round: a boundary passes for a full checkpoint" recovery/checkpoint_round.c \
    'if (rk_signature_is_boundary(signature)) {' 'if (false) {'
mutate "round: verify-replay gathers no hashes" recovery/checkpoint_round.c \
    '!roster->policy.verify_replay' 'roster'
mutate "round: the owners of the last checkpoint are counted again" recovery/checkpoint_round.c \
    'round->local_owners = (rk_slot_set){0};' ''
mutate "round: a message is left unreceived" recovery/checkpoint_round.c \
    'round->balance.count == 0 || round' 'true || round'
mutate "round: members of a group keep different results" recovery/checkpoint_round.c \
    '&& round->balance.hash != 0' '&& false'
mutate "round: a finalize does not compare messages" recovery/checkpoint_round.c \
    ' || round->kind == RK_CALL_FINALIZE' ''
mutate "round: only one replica is made" recovery/checkpoint_round.c \
    'RK_MIN(roster->policy.replicas, others)' 'RK_MIN(1, others)'
mutate "round: no barrier follows the replication" recovery/checkpoint_round.c \
    'RK_ROUND_REPLICATION ? RK_ROUND_LAST :' 'RK_ROUND_REPLICATION ? RK_ROUND_COMPLETE :'
mutate "round: whoever differs from rank 0 has diverged" recovery/checkpoint_round.c \
    '2 * votes > count || count == 0' 'count == 0'
mutate "round: slow checkpoints come as often as quick ones" recovery/checkpoint_timer.c \
    'CHECKPOINT_COST_RATIO * cost_ms' '0 * cost_ms'
mutate "round: a checkpoint is due at once after a load" recovery/checkpoint_timer.c \
    'recovery->held.boundary ? 0 :' 'recovery ? 0 :'
mutate "round: each boundary puts the next comparison off" recovery/checkpoint_timer.c \
    'if (timer->was_due) {' 'if (true) {'

# Several processes in a pod.
mutate "processes: a call runs once any has made it" recovery/processes.c \
    'routed == all_of(recovery)' '(routed & all_of(recovery)) != 0'
mutate "processes: their calls are not compared" recovery/processes.c \
    'uint32_t local = 1;' 'uint32_t local = 2;'
mutate "processes: the last one's init counts for all" recovery/processes.c \
    'status->has_trainer &=' 'status->has_trainer ='
mutate "processes: an understudy is ready once its last one is" recovery/processes.c \
    'status->ready &= recovery->cursors[local].in_load;' \
    'status->ready = recovery->seat != recovery->slot && recovery->cursors[local].in_load;'
mutate "processes: one that dies takes its neighbours' places with it" recovery/processes.c \
    'recovery->cursors[local] = (rk_cursor){0};' \
    'recovery->cursors[local] = recovery->cursors[0] = (rk_cursor){0};'
mutate "processes: one that died in a call keeps the others waiting" recovery/processes.c \
    'call_runs ? all_of' 'call_runs && false ? all_of'
mutate "processes: results are evicted under a neighbour's replay" recovery/processes.c \
    'oldest = RK_MIN(oldest, cursor' 'oldest = (cursor'
mutate "processes: a broadcast waits for an absent root" recovery/processes.c \
    'rk_slot_set_has(contributors, root / processes)' 'true'
mutate "processes: the last one's shared part is kept" recovery/processes.c \
    '.shared_from = 0' '.shared_from = recovery->processes - 1'
mutate "processes: only the last one's local part counts" recovery/processes.c \
    'checkpoint.has_local |=' 'checkpoint.has_local ='
mutate "processes: an image comes from one that has restarted" recovery/processes.c \
    'recovery->cursors[*local].waited_at + 1 == recovery->held.checkpoint' 'true'
mutate "processes: only the first one's live state counts" recovery/live_state.c \
    'any_has_caught_up(recovery, 0, recovery->processes));' 'any_has_caught_up(recovery, 0, 1));'
mutate "processes: any lends the share that one keeps" recovery/live_state.c \
    'bool any = *local == RK_ANY_LOCAL_RANK;' 'bool any = true;'
mutate "processes: all are restarted when one hangs" recovery/restart.c \
    'rk_restart_progress(policy, recovery, in_call).late & hints->stalled_locals' \
    'in_call | hints->stalled_locals'
mutate "processes: only the first one's deaths are counted" recovery/restart.c \
    'policy->deaths[local].count < MOST_DEATHS' 'policy->deaths[0].count < MOST_DEATHS'

exit "$status"
