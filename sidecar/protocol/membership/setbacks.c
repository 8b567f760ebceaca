/* Crash loops, and slots that keep losing their pods. They are counted in the roster, since what
 * kills a trainer may take its sidecar too. */
#include <inttypes.h>

#include "base/text.h"
#include "protocol/membership/decision.h"

enum {
    MOST_CONTAINERS = 3, /* of one pod */
    MOST_LOSSES = 8      /* of one slot */
};

/* False if no member that is left knows. */
static bool find_furthest_call(const rk_member *member, uint64_t *call) {
    bool known = false;
    *call = 0;
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && rk_in_touch(member, peer) && peer->last.status.has_history) {
            *call = RK_MAX(*call, peer->last.progress.done);
            known = true;
        }
    }
    return known;
}

static void start_counting(rk_roster *next, uint64_t call) {
    next->setbacks = (rk_setbacks){.call = call};
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        next->slots[slot].losses = 0;
    }
}

/* Members that are stuck together can be one call apart. */
static void count_at(rk_roster *next, uint64_t call) {
    if (call > next->setbacks.call + 1 || call + 1 < next->setbacks.call) {
        start_counting(next, call);
    }
}

void rk_forget_old_setbacks(rk_member *member) {
    uint64_t call;
    if (find_furthest_call(member, &call) && call > member->proposal.setbacks.call + 1) {
        start_counting(&member->proposal, 0);
    }
}

void rk_count_loss(rk_member *member, uint32_t slot) {
    rk_roster *next = &member->proposal;
    uint64_t call;
    /* With nobody left, it is the rollbacks that are counted. */
    if (!find_furthest_call(member, &call)) {
        return;
    }
    count_at(next, call);
    if (++next->slots[slot].losses >= MOST_LOSSES) {
        rk_error reason;
        rk_error_set(&reason,
                     "slot %" PRIu32
                     " lost its worker %d times, last %s, and the job got no further "
                     "than call %" PRIu64 ". Look for a container that is killed for its memory",
                     slot, MOST_LOSSES, member->view.roster.slots[slot].member.pod, call);
        rk_end_job(member, REKNIT_FAILED, reason.text);
    }
}

static bool take_slot_from(rk_member *member, uint32_t slot, bool even_with_no_spare) {
    if ((even_with_no_spare || rk_spare_for(member, slot)) &&
        rk_can_recover_without_seat(member, slot)) {
        rk_evict(member, slot, RK_LOSS_CRASHED);
        return true;
    }
    return rk_retire_for_spare(member, slot, RK_LOSS_CRASHED);
}

static bool awaits_answer(const rk_member *member, const rk_peer *peer) {
    const rk_roster *roster = &member->view.roster;
    const rk_setbacks *setbacks = &roster->setbacks;
    if (peer->last.status.crash_loop == 0 || !rk_in_touch(member, peer) ||
        (setbacks->crashed.incarnation == peer->last.identity.incarnation &&
         setbacks->crash_loops >= peer->last.status.crash_loop)) {
        return false;
    }
    if (peer->seat != RK_NO_SLOT) {
        return (uint32_t)peer->seat < roster->slot_count;
    }
    /* A heartbeat from an older epoch may be that of an incarnation since evicted. */
    return peer->last.epoch == roster->epoch &&
           (roster->epoch == 0 || roster->phase == RK_PHASE_PAUSED);
}

static bool fail_for_crashes(rk_member *member, const rk_peer *peer, bool in_another_pod) {
    const rk_setbacks *earlier = &member->proposal.setbacks;
    rk_error reason;
    rk_error_set(&reason, "%s. ", peer->last.status.crash_reason);
    if (in_another_pod) {
        rk_text_append(reason.text, sizeof reason.text, "So it was in another pod: %s",
                       earlier->reason);
    } else {
        rk_text_append(reason.text, sizeof reason.text,
                       "So it was in %d containers of this pod, and no spare could take its place",
                       MOST_CONTAINERS);
    }
    member->proposal.setbacks.reason[0] = '\0';
    return rk_end_job(member, REKNIT_FAILED, reason.text);
}

static bool answer_crash_loop(rk_member *member, const rk_peer *peer) {
    rk_roster *next = &member->proposal;
    rk_setbacks *setbacks = &next->setbacks;
    const rk_member_status *status = &peer->last.status;
    bool trains = peer->seat != RK_NO_SLOT;
    /* A newcomer that has no history yet cannot tell where the job is. */
    if (trains && status->crash_call > 0) {
        count_at(next, status->crash_call);
    }
    if (setbacks->crash_loops > 0 &&
        strcmp(setbacks->crashed.pod_uid, peer->last.identity.pod_uid) != 0) {
        return fail_for_crashes(member, peer, true);
    }
    bool replaced =
        trains && take_slot_from(member, (uint32_t)peer->seat, setbacks->crash_loops > 0);
    if (!replaced && trains && !rk_can_recover_without_seat(member, (uint32_t)peer->seat) &&
        (rk_candidate_is_coming(member) || rk_spare_for(member, (uint32_t)peer->seat))) {
        return false; /* its pod may end with its container, so it waits to pass its state on */
    }
    if (!replaced && setbacks->crash_loops + 1 >= MOST_CONTAINERS && (trains || next->epoch == 0)) {
        return fail_for_crashes(member, peer, false);
    }
    setbacks->crashed = peer->last.identity;
    setbacks->crash_loops = RK_MAX(setbacks->crash_loops + 1, status->crash_loop);
    rk_text_copy(setbacks->reason, sizeof setbacks->reason, status->crash_reason);
    return replaced;
}

/* As when its container does not come back, or a hung process cannot be killed. */
static bool has_long_had_no_trainer(rk_member *member, const rk_peer *peer) {
    int64_t limit = member->config.stall_timeout_ms;
    return limit > 0 && rk_in_touch(member, peer) && !peer->last.status.has_trainer &&
           peer->last.status.crash_loop == 0 && rk_member_due(member, peer->progress_at + limit);
}

bool rk_handle_crashes(rk_member *member) {
    for (size_t i = 0; i < member->peers.count; i++) {
        if (awaits_answer(member, member->peers.all[i])) {
            return answer_crash_loop(member, member->peers.all[i]);
        }
    }
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && has_long_had_no_trainer(member, peer) && take_slot_from(member, slot, false)) {
            return true;
        }
    }
    return false;
}
