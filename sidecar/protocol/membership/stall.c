/* Trainers that keep the others waiting. */
#include "protocol/membership/decision.h"

enum {
    MOST_DOUBLINGS = 16
};

/* The ring as a whole, since a trainer may be waiting for another in a way that Reknit cannot see.
 */
typedef struct {
    rk_slot_set late;
    rk_progress sum; /* the members' progress, each field at its highest */
    int64_t moved_at;
    int64_t heard_at; /* from every late member, by this time */
} ring_progress;

/* False if some member's progress is not known. */
static bool sum_up(const rk_member *member, ring_progress *ring) {
    *ring = (ring_progress){.moved_at = INT64_MIN, .heard_at = member->now};
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (!peer) {
            continue;
        }
        if (!rk_in_touch(member, peer)) {
            return false;
        }
        const rk_progress *progress = &peer->last.progress;
        if (progress->late != 0) {
            rk_slot_set_add(&ring->late, slot);
            ring->heard_at = RK_MIN(ring->heard_at, peer->heard_at);
        }
        ring->moved_at = RK_MAX(ring->moved_at, peer->progress_at);
        ring->sum.done = RK_MAX(ring->sum.done, progress->done);
        ring->sum.hangs = RK_MAX(ring->sum.hangs, progress->hangs);
        ring->sum.late |= progress->late;
        ring->sum.waiting |= progress->waiting;
        ring->sum.catching_up |= progress->catching_up;
    }
    return true;
}

/* Work that is only slow gets through, as the time doubles with each restart. A start-up or a
 * replay gets as long as a worker that is missing. */
static int64_t time_to_hang(const rk_member *member, const rk_progress *sum) {
    const rk_member_config *config = &member->config;
    if (config->stall_timeout_ms == 0) {
        return INT64_MAX;
    }
    int64_t limit = config->stall_timeout_ms << RK_MIN(sum->hangs, MOST_DOUBLINGS);
    return sum->catching_up ? RK_MAX(limit, config->rejoin_timeout_ms) : limit;
}

void rk_hint_at_stall(rk_member *member, rk_leader_hints *hints) {
    ring_progress ring;
    if (!rk_ring_is_live(member) || !sum_up(member, &ring) || !ring.sum.waiting ||
        ring.sum.late == 0) {
        return;
    }
    int64_t still_for = ring.heard_at - ring.moved_at;
    bool hangs = still_for >= time_to_hang(member, &ring.sum);
    if (hangs || still_for >= RK_STALL_TIMEOUTS * rk_member_timeout(member)) {
        hints->stalled = ring.late;
        hints->stalled_locals = ring.sum.late;
        hints->stalled_call = ring.sum.done;
        hints->hang = hangs ? member->view.incarnation + (uint64_t)ring.moved_at : 0;
    }
}
