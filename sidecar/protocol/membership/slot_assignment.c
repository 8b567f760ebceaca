/* Who gets an empty slot, and when the ring goes on without it. */
#include <string.h>

#include "base/text.h"
#include "protocol/fingerprint.h"
#include "protocol/membership/decision.h"

/* How long a ring that could start small waits for trainers that it knows to be starting. */
enum {
    START_UP_TIMEOUTS = 12
};

rk_slot_set rk_empty_slots(const rk_roster *roster) {
    rk_slot_set empty = {0};
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        if (roster->slots[slot].member.incarnation == 0 && !roster->slots[slot].dropped) {
            rk_slot_set_add(&empty, slot);
        }
    }
    return empty;
}

static bool is_available(const rk_member *member, const rk_peer *peer) {
    bool linked = peer->link != 0 || peer->last.identity.incarnation == member->view.incarnation;
    return peer->seat == RK_NO_SLOT && linked && rk_in_touch(member, peer) &&
           peer->last.status.failure == REKNIT_OK && rk_peer_notice(peer)->deadline_ms == 0;
}

static bool could_train(const rk_member *member, const rk_peer *peer) {
    const rk_roster *roster = &member->view.roster;
    const rk_member_status *status = &peer->last.status;
    /* A heartbeat from an older epoch, or from a seat, may be of an incarnation since evicted. */
    return is_available(member, peer) && peer->last.epoch == roster->epoch && status->epoch == 0 &&
           status->has_trainer &&
           (roster->epoch == 0 || strcmp(status->environment, roster->environment) == 0);
}

bool rk_is_candidate(const rk_member *member, const rk_peer *peer) {
    return could_train(member, peer) && !rk_peer_has_notice(peer);
}

bool rk_candidate_is_coming(const rk_member *member) {
    for (size_t i = 0; i < member->peers.count; i++) {
        const rk_peer *peer = member->peers.all[i];
        if (is_available(member, peer) && !rk_peer_has_notice(peer) && !could_train(member, peer)) {
            return true;
        }
    }
    return false;
}

static bool is_chosen(const rk_member *member, const rk_peer *const *chosen, const rk_peer *peer) {
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        if (chosen[slot] == peer) {
            return true;
        }
    }
    return false;
}

static uint32_t choose(const rk_member *member, const rk_slot_set *wanted,
                       bool (*fits)(const rk_member *, const rk_peer *), const rk_peer **chosen) {
    const rk_peers *peers = &member->peers;
    uint32_t slots = member->view.roster.slot_count;
    uint32_t open = rk_slot_set_count(wanted);
    uint32_t added = 0;
    for (int pass = 0; pass < 2; pass++) {
        uint32_t lowest = 0;
        for (size_t i = 0; i < peers->count && added < open; i++) {
            const rk_peer *peer = peers->all[i];
            while (lowest < slots && (chosen[lowest] || !rk_slot_set_has(wanted, lowest))) {
                lowest++;
            }
            uint32_t slot = pass == 0 ? (uint32_t)peer->last.index : lowest;
            if (slot < slots && rk_slot_set_has(wanted, slot) && !chosen[slot] &&
                fits(member, peer) && !is_chosen(member, chosen, peer)) {
                chosen[slot] = peer;
                added++;
            }
        }
    }
    return added;
}

uint32_t rk_choose_candidates(const rk_member *member, const rk_slot_set *wanted,
                              const rk_peer **chosen) {
    return choose(member, wanted, rk_is_candidate, chosen);
}

uint32_t rk_choose_anybody(const rk_member *member, const rk_slot_set *wanted,
                           const rk_peer **chosen) {
    uint32_t added = rk_choose_candidates(member, wanted, chosen);
    return added + choose(member, wanted, could_train, chosen);
}

/* The first ring takes its environment from its members. */
static bool agree_on_environment(rk_member *member, const rk_peer *const *chosen) {
    rk_roster *next = &member->proposal;
    const char *by_rank[RK_MAX_WORKERS];
    const char *any = "";
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        by_rank[slot] = chosen[slot] ? chosen[slot]->last.status.environment : NULL;
        any = chosen[slot] ? by_rank[slot] : any;
    }
    rk_error error;
    if (rk_fingerprints_compare(by_rank, next->slot_count, &error) != REKNIT_OK) {
        return !rk_end_job(member, REKNIT_MISMATCH, error.text);
    }
    rk_text_copy(next->environment, sizeof next->environment, any);
    return true;
}

/* A ring with no state is in no hurry: pods that start together should not be left behind. */
static bool may_drop_now(rk_member *member, rk_seat_counts count) {
    const rk_leadership *leadership = &member->leadership;
    int64_t shrink_after = member->config.shrink_after_ms;
    if (count.history_in_touch) {
        return rk_member_due(member, leadership->whole_at + shrink_after) &&
               (member->view.roster.spares == 0 || rk_has_heard_spares(member));
    }
    int64_t timeouts = rk_candidate_is_coming(member) ? START_UP_TIMEOUTS : 1;
    int64_t patience =
        RK_MIN(timeouts * rk_member_timeout(member), member->config.rejoin_timeout_ms / 2);
    return rk_member_due(member, leadership->arrived_at + RK_MAX(shrink_after, patience));
}

/* The first few losses at one call may be one burst of preemptions. */
static bool has_backed_off(rk_member *member, const rk_slot_set *empty) {
    uint32_t losses = 1;
    for (uint32_t slot = 0; slot < member->proposal.slot_count; slot++) {
        losses =
            RK_MAX(losses, rk_slot_set_has(empty, slot) ? member->proposal.slots[slot].losses : 0);
    }
    return rk_member_due(member, member->leadership.whole_at + rk_backoff_ms(member, losses - 1));
}

static bool has_understudy(const rk_member *member, uint32_t slot) {
    const rk_slot *handover_seat = rk_roster_handover_seat(&member->proposal, slot);
    return handover_seat->member.incarnation != 0 && !handover_seat->retiring;
}

/* An understudy waits for a checkpoint, which a ring that is short of members never reaches. */
static void free_understudies(rk_member *member) {
    for (uint32_t slot = 0; slot < member->proposal.slot_count; slot++) {
        bool needed = member->proposal.slots[slot].member.incarnation == 0 &&
                      !member->proposal.slots[slot].dropped;
        if (has_understudy(member, slot) && !needed) {
            rk_evict(member, member->proposal.slot_count + slot, RK_LOSS_DISMISSED);
        }
    }
}

static void fill_or_drop(rk_member *member, const rk_slot_set *empty,
                         const rk_peer *const *chosen) {
    rk_roster *next = &member->proposal;
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        rk_slot *seat = &next->slots[slot];
        if (!rk_slot_set_has(empty, slot)) {
            continue;
        }
        if (chosen[slot]) {
            seat->member = chosen[slot]->last.identity;
            seat->since_epoch = next->epoch + 1;
        } else if (has_understudy(member, slot)) {
            rk_slot *handover_seat = rk_roster_handover_seat(next, slot);
            seat->member = handover_seat->member;
            seat->since_epoch = handover_seat->since_epoch;
            *handover_seat = (rk_slot){0};
        } else {
            seat->dropped = true;
        }
    }
}

/* Admitting only when that makes the ring whole keeps a mass loss to a few epochs. */
bool rk_make_whole(rk_member *member, rk_seat_counts count) {
    rk_roster *next = &member->proposal;
    rk_leadership *leadership = &member->leadership;
    if (member->view.roster.phase == RK_PHASE_RUNNING) {
        leadership->whole_at = leadership->arrived_at = member->now;
    }
    rk_slot_set empty = rk_empty_slots(next);
    rk_slot_set open = {0};
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        if (rk_slot_set_has(&empty, slot) && !has_understudy(member, slot)) {
            rk_slot_set_add(&open, slot);
        }
    }
    /* A leader that is cut off from the job's state would only admit those cut off with it. */
    if (rk_slot_set_count(&empty) == 0 ||
        (!count.history_in_touch && count.in_touch < count.alive)) {
        return false;
    }
    const rk_peer *chosen[RK_MAX_WORKERS] = {0};
    uint32_t arrivals = rk_choose_anybody(member, &open, chosen);
    if (arrivals > leadership->arrivals) {
        leadership->arrived_at = member->now;
    }
    leadership->arrivals = arrivals;
    uint32_t unfilled = rk_slot_set_count(&open) - arrivals;
    if (rk_roster_seated(next) + rk_slot_set_count(&empty) - unfilled < next->policy.min_workers) {
        free_understudies(member);
        return false;
    }
    if ((unfilled > 0 && !may_drop_now(member, count)) || !has_backed_off(member, &empty)) {
        return false;
    }
    if (next->epoch == 0 && !(agree_on_environment(member, chosen) && rk_begin_history(member))) {
        return false;
    }
    fill_or_drop(member, &empty, chosen);
    return true;
}
