/* Planned changes of members: hand-over, leaving and growth. Each waits for a checkpoint at which
 * the whole ring holds, so that no step is lost or repeated. */
#include "protocol/membership/decision.h"
#include "protocol/placement.h"

enum {
    /* With more time than this left, a member trains on in the hope of a spare. */
    LEAVING_TIME_MS = 30000,
};

typedef enum {
    CHANGE_NONE,
    CHANGE_SWAP, /* the understudy takes the slot, whether from a member or from nobody */
    CHANGE_LEAVE,
} slot_change;

static bool ends_within(rk_member *member, const rk_peer *peer, int64_t milliseconds) {
    int64_t deadline = peer ? rk_peer_notice(peer)->deadline_ms : 0;
    return deadline != 0 && rk_member_due(member, deadline - milliseconds);
}

static const rk_peer *understudy_of(const rk_member *member, uint32_t slot) {
    const rk_roster *roster = &member->view.roster;
    const rk_peer *peer = member->peers.seats[roster->slot_count + slot];
    return peer && !rk_roster_handover_seat(roster, slot)->retiring ? peer : NULL;
}

/* A member that trains has the job's state. */
static bool state_stays(const rk_member *member, bool despite_notice) {
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && peer->last.status.has_state && (despite_notice || !rk_peer_has_notice(peer))) {
            return true;
        }
    }
    return false;
}

/* Members that are staying hold all that this one does. */
static bool is_dispensable(const rk_member *member, uint32_t slot) {
    const rk_roster *roster = &member->view.roster;
    rk_peer *const *seats = member->peers.seats;
    uint32_t holders[RK_MAX_WORKERS];
    if (!state_stays(member, false)) {
        return false;
    }
    if (seats[slot]->last.status.has_local && !rk_roster_elastic(roster)) {
        for (uint32_t i = rk_placement_holders(roster, slot, holders); i > 0; i--) {
            if (!rk_peer_has_notice(seats[holders[i - 1]])) {
                return true;
            }
        }
        return false;
    }
    return true;
}

static bool spare_in_sight(const rk_member *member) {
    for (size_t i = 0; i < member->peers.count; i++) {
        if (rk_is_candidate(member, member->peers.all[i])) {
            return true;
        }
    }
    return rk_candidate_is_coming(member);
}

static bool must_leave(rk_member *member, const rk_peer *peer) {
    return ends_within(member, peer, RK_LAST_CHANCE_MS) ||
           (ends_within(member, peer, LEAVING_TIME_MS) && rk_has_heard_spares(member) &&
            !spare_in_sight(member));
}

/* `saved`: the checkpoint at which it would happen is on disk. */
static slot_change change_for(rk_member *member, uint32_t slot, bool saved) {
    const rk_peer *holder = member->peers.seats[slot];
    const rk_peer *understudy = understudy_of(member, slot);
    if (understudy && (!holder || rk_peer_has_notice(holder))) {
        bool last_chance = ends_within(member, holder, RK_LAST_CHANCE_MS);
        bool ready = understudy->last.status.ready && !rk_peer_has_notice(understudy);
        return rk_in_touch(member, understudy) && (ready || last_chance) ? CHANGE_SWAP
                                                                         : CHANGE_NONE;
    }
    return must_leave(member, holder) && (saved || is_dispensable(member, slot)) ? CHANGE_LEAVE
                                                                                 : CHANGE_NONE;
}

void rk_hint_at_handover(rk_member *member, rk_leader_hints *hints) {
    const rk_roster *roster = &member->view.roster;
    bool can_save = roster->policy.has_checkpoint_dir;
    member->leadership.wants_hold = false;
    if (!rk_ring_is_live(member)) {
        return;
    }
    bool any_leaves = false;
    uint32_t staying = 0;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *holder = member->peers.seats[slot];
        slot_change change = change_for(member, slot, can_save);
        hints->hold |= change != CHANGE_NONE;
        any_leaves |= change == CHANGE_LEAVE;
        staying += holder && !rk_peer_has_notice(holder);
    }
    /* A ring that stops for want of members makes no checkpoint if the rest get notices too. */
    hints->save =
        can_save && (staying == 0 || (any_leaves && staying < roster->policy.min_workers));
    /* Only a write ends a hold, and a ring that is whole must train on through an outage. So the
     * store is read often, and must have just answered. */
    member->leadership.wants_hold = hints->hold;
    hints->hold &= member->store_error.text[0] == '\0' &&
                   member->now - member->leadership.read_at < 3 * rk_member_interval(member);
}

static void swap(rk_roster *next, uint32_t slot) {
    rk_slot *handover_seat = rk_roster_handover_seat(next, slot);
    rk_slot leaving = next->slots[slot];
    next->slots[slot] =
        (rk_slot){.member = handover_seat->member, .since_epoch = handover_seat->since_epoch};
    *handover_seat = (rk_slot){.member = leaving.member,
                               .since_epoch = leaving.since_epoch,
                               .retiring = leaving.member.incarnation != 0};
}

const rk_peer *rk_spare_for(const rk_member *member, uint32_t slot) {
    const rk_peer *waiting = member->peers.seats[member->view.roster.slot_count + slot];
    if (waiting) {
        bool fit = !rk_roster_handover_seat(&member->view.roster, slot)->retiring &&
                   rk_in_touch(member, waiting);
        return fit ? waiting : NULL;
    }
    rk_slot_set wanted = {0};
    const rk_peer *chosen[RK_MAX_WORKERS] = {0};
    rk_slot_set_add(&wanted, slot);
    rk_choose_anybody(member, &wanted, chosen);
    return chosen[slot];
}

bool rk_retire_for_spare(rk_member *member, uint32_t slot, rk_loss loss) {
    rk_roster *next = &member->proposal;
    const rk_peer *spare = rk_spare_for(member, slot);
    if (!spare || rk_peer_notice(spare)->deadline_ms != 0 || !rk_ring_is_live(member)) {
        return false;
    }
    if (spare->seat == RK_NO_SLOT) {
        *rk_roster_handover_seat(next, slot) =
            (rk_slot){.member = spare->last.identity, .since_epoch = next->epoch + 1};
    }
    swap(next, slot);
    next->slots[slot].last_loss = loss;
    return true;
}

/* All must hold, so that whoever survives the next loss has this checkpoint. */
bool rk_end_hold(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    bool saving = false;
    bool saved = true;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && peer->last.status.held_epoch != roster->epoch) {
            return false;
        }
        saving |= peer && peer->last.status.saving == RK_SAVING;
        saved &= !peer || peer->last.status.saving == RK_SAVED;
    }
    /* One that left now would not finish its files. */
    for (uint32_t slot = 0; saving && slot < roster->slot_count; slot++) {
        if (change_for(member, slot, true) == CHANGE_LEAVE) {
            return false;
        }
    }
    member->proposal.held_on_disk = saved;
    bool live = rk_ring_is_live(member);
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        /* If all the others left, its older checkpoint would be taken for the job's state. */
        if (live && rk_roster_handover_seat(roster, slot)->retiring) {
            rk_evict(member, roster->slot_count + slot, RK_LOSS_PREEMPTED);
        }
        slot_change change = change_for(member, slot, saved);
        if (change == CHANGE_SWAP &&
            rk_roster_handover_seat(&member->proposal, slot)->member.incarnation) {
            swap(&member->proposal, slot);
        } else if (change == CHANGE_LEAVE) {
            rk_evict(member, slot, RK_LOSS_PREEMPTED);
        }
    }
    return true;
}

/* The ring was paused by members that left at a checkpoint, which all have written to disk. */
static bool paused_on_disk(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_slot_set empty = rk_empty_slots(roster);
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        bool lost = seat < roster->slot_count && rk_slot_set_has(&empty, seat) &&
                    roster->slots[seat].last_loss != RK_LOSS_PREEMPTED;
        if (lost ||
            (peer && peer->last.status.has_history && peer->last.status.saving != RK_SAVED)) {
            return false;
        }
    }
    return roster->held_on_disk; /* one that has left may have failed to write its files */
}

/* Those that stay could replay the job for those that go. */
static bool would_do_without(const rk_member *member, const bool *going) {
    const rk_roster *roster = &member->view.roster;
    const rk_journal_state *reports[RK_MAX_SEATS];
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        bool stays = peer && !going[seat] && rk_in_touch(member, peer);
        reports[seat] = stays ? &peer->last.status.report : NULL;
    }
    rk_plan plan = {0};
    rk_error why;
    rk_plan_outcome outcome = rk_plan_make(roster, reports, &plan, &why);
    /* They may only have staged the checkpoint, and would then drop it. */
    bool keeps_checkpoint = plan.checkpoint >= member->leadership.plan.checkpoint;
    rk_plan_free(&plan);
    return outcome == RK_PLAN_MADE && keeps_checkpoint;
}

/* A member that waited out its deadline would hold up a drain, and its pod's replacement. */
bool rk_release_from_pause(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    const rk_plan *plan = &member->leadership.plan;
    if (roster->phase != RK_PHASE_PAUSED || member->leadership.planned_epoch != roster->epoch) {
        return false;
    }
    bool at_checkpoint = plan->checkpoint > 0 && plan->cut == plan->checkpoint;
    bool going[RK_MAX_SEATS] = {0};
    bool any = false;
    bool all_must = at_checkpoint;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        bool must = must_leave(member, member->peers.seats[seat]);
        going[seat] = roster->slots[seat].retiring || (must && at_checkpoint);
        any |= going[seat];
        all_must &= must || !going[seat];
    }
    if (!any || !((all_must && paused_on_disk(member)) || would_do_without(member, going))) {
        return false;
    }
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        if (going[seat]) {
            rk_evict(member, seat, RK_LOSS_PREEMPTED);
        }
    }
    return true;
}

static void clear_handover_seat(rk_member *member, uint32_t slot) {
    const rk_roster *roster = &member->view.roster;
    uint32_t seat = roster->slot_count + slot;
    const rk_peer *holder = member->peers.seats[slot];
    const rk_peer *waiting = member->peers.seats[seat];
    if (!waiting) {
        return;
    }
    if (roster->slots[seat].retiring) {
        /* Not at once: if this takes an epoch, that should not add to the hand-over's pause. */
        if (rk_member_due(member, member->leadership.written_at + rk_member_interval(member) / 2) &&
            state_stays(member, true)) {
            rk_evict(member, seat, RK_LOSS_PREEMPTED);
        }
    } else if (rk_peer_has_notice(waiting) ||
               (holder && !rk_peer_has_notice(holder) && member->leadership.listed)) {
        rk_evict(member, seat, RK_LOSS_DISMISSED);
    }
}

/* Slots that are about to be lost come before those that are lost already. */
static void assign_understudies(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_slot_set ending = {0};
    rk_slot_set others = {0};
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *holder = member->peers.seats[slot];
        if (holder && !holder->last.status.setup_ended) {
            return;
        }
        if (!member->peers.seats[roster->slot_count + slot] &&
            (!holder || rk_peer_has_notice(holder))) {
            rk_slot_set_add(holder && rk_peer_notice(holder)->deadline_ms ? &ending : &others,
                            slot);
        }
    }
    const rk_peer *chosen[RK_MAX_WORKERS] = {0};
    rk_choose_candidates(member, &ending, chosen);
    rk_choose_candidates(member, &others, chosen);
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        if (chosen[slot]) {
            *rk_roster_handover_seat(&member->proposal, slot) =
                (rk_slot){.member = chosen[slot]->last.identity, .since_epoch = roster->epoch + 1};
        }
    }
}

void rk_manage_handover_seats(rk_member *member) {
    /* A new epoch would let the ring out of a hold before it had served. */
    if (!rk_plan_is_carried_out(member) || member->leadership.hints.hold) {
        return;
    }
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        clear_handover_seat(member, slot);
    }
    assign_understudies(member);
}
