/* The order in which a leader decides. */
#include "protocol/membership/decision.h"

/* The figures that are in the roster only for people to read. */
static void update_figures(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_roster *next = &member->proposal;
    const rk_leader_hints *hints = &member->leadership.hints;
    next->stalled = rk_slot_set_describe_ranks(&hints->stalled, RK_MAX(member->config.processes, 1),
                                               hints->stalled_locals);
    next->spares = 0;
    for (size_t i = 0; i < member->peers.count; i++) {
        const rk_peer *peer = member->peers.all[i];
        if (peer->seat != RK_NO_SLOT && peer->last.status.epoch >= roster->rollback.epoch) {
            next->step = RK_MAX(next->step, peer->last.progress.step);
        }
        next->spares += roster->epoch > 0 && rk_is_candidate(member, peer);
    }
}

static bool any_may_start_over(const rk_member *member) {
    for (size_t i = 0; i < member->peers.count; i++) {
        const rk_peer *peer = member->peers.all[i];
        if (peer->seat != RK_NO_SLOT && peer->last.status.may_start_over) {
            return true;
        }
    }
    return false;
}

static bool seats_differ(const rk_roster *a, const rk_roster *b) {
    for (uint32_t seat = 0; seat < rk_roster_seats(a); seat++) {
        if (a->slots[seat].member.incarnation != b->slots[seat].member.incarnation) {
            return true;
        }
    }
    return false;
}

/* A leader that gives up its own seat names a successor, so that nobody need time it out. */
static void step_down_if_evicted(rk_member *member) {
    rk_roster *next = &member->proposal;
    if (rk_roster_find(&member->view.roster, member->view.incarnation) == RK_NO_SLOT ||
        rk_roster_find(next, member->view.incarnation) != RK_NO_SLOT) {
        return;
    }
    next->leader = (rk_identity){0};
    next->minority = 0;
    for (uint32_t slot = 0; slot < next->slot_count && next->leader.incarnation == 0; slot++) {
        const rk_peer *peer = rk_peers_find(&member->peers, next->slots[slot].member.incarnation);
        if (peer && rk_in_touch(member, peer)) {
            next->leader = peer->last.identity;
        }
    }
}

/* A rollback follows an epoch that has been counted. At a checkpoint that all hold at, a hand-over
 * or a growth mends nothing. */
static bool is_recovery(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    const rk_roster *next = &member->proposal;
    if (roster->epoch == 0 || next->phase != RK_PHASE_RUNNING ||
        next->rollback.generation != roster->rollback.generation) {
        return false;
    }
    bool planned = roster->phase == RK_PHASE_RUNNING;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        const rk_slot *seat = &next->slots[slot];
        bool lost = seat->member.incarnation != roster->slots[slot].member.incarnation &&
                    seat->last_loss != RK_LOSS_NONE;
        planned &= !peer || (peer->last.status.held_epoch == roster->epoch && !lost);
    }
    return !planned;
}

static void finish_seating(rk_member *member) {
    rk_roster *next = &member->proposal;
    for (uint32_t seat = 0; seat < rk_roster_seats(next); seat++) {
        uint64_t holder = next->slots[seat].member.incarnation;
        const rk_peer *peer = rk_peers_find(&member->peers, holder);
        next->spares -= next->spares > 0 && peer && peer->seat == RK_NO_SLOT;
    }
    step_down_if_evicted(member);
}

/* An understudy may come, and a retiring member go, while calls are in flight. An understudy's
 * going may leave messages half sent, and so may that of a retiring member that lends. */
static bool may_amend(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t seat = roster->slot_count; seat < rk_roster_seats(roster); seat++) {
        const rk_slot *before = &roster->slots[seat];
        bool goes = before->member.incarnation != 0 &&
                    before->member.incarnation != member->proposal.slots[seat].member.incarnation;
        if (goes && (!before->retiring || member->leadership.plan.retiring_lends)) {
            return false;
        }
    }
    return rk_plan_is_carried_out(member);
}

static void begin_epoch(rk_member *member, bool disturbed) {
    rk_roster *next = &member->proposal;
    rk_slot_set empty = rk_empty_slots(next);
    next->epoch++;
    next->amendment = 0;
    next->phase = rk_slot_set_count(&empty) == 0 ? RK_PHASE_RUNNING : RK_PHASE_PAUSED;
    if (disturbed) {
        next->disturbed_epoch = next->epoch;
        next->recoveries += is_recovery(member);
    }
}

/* Returns whether the members that train are concerned. */
static bool change_members(rk_member *member, rk_seat_counts count, bool silent_too) {
    const rk_roster *roster = &member->view.roster;
    bool disturbed = rk_evict_the_lost(member, silent_too);
    if (!seats_differ(roster, &member->proposal)) {
        disturbed = rk_handle_crashes(member);
    }
    if (rk_roster_ended(&member->proposal)) {
        return false;
    }
    bool all_in_touch = count.in_touch == rk_roster_seated(roster);
    if (!disturbed && all_in_touch && roster->phase == RK_PHASE_RUNNING) {
        disturbed = rk_mend_links(member) || rk_end_hold(member) ||
                    (!seats_differ(roster, &member->proposal) && rk_rescue_by_spare(member));
    }
    disturbed |= rk_make_whole(member, count);
    if (!disturbed && !seats_differ(roster, &member->proposal)) {
        disturbed = rk_roll_back_or_fail(member) || rk_release_from_pause(member);
    }
    if (!disturbed) {
        rk_manage_handover_seats(member);
    }
    return disturbed;
}

/* A new leader that paused the ring just before a spare had found it would have to write again. */
static bool awaits_spare(rk_member *member) {
    rk_slot_set empty = rk_empty_slots(&member->proposal);
    return rk_slot_set_count(&empty) > 0 && member->proposal.spares == 0 &&
           member->view.roster.spares > 0 && !rk_has_heard_spares(member);
}

bool rk_decide(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_roster *next = &member->proposal;
    rk_seat_counts count = rk_count_seats(member);
    bool silent_too = rk_may_evict_the_silent(member, count);
    if (member->store_busy) {
        return false; /* the proposal may be on its way */
    }
    rk_roster_copy(next, roster);
    update_figures(member);
    next->may_start_over |= any_may_start_over(member);
    rk_forget_old_setbacks(member);
    if (rk_decide_end(member, count)) {
        return true;
    }
    bool disturbed = change_members(member, count, silent_too);
    next->minority = silent_too && disturbed ? 0 : member->leadership.minority;
    if (rk_roster_ended(next)) {
        return true;
    }
    if (awaits_spare(member)) {
        return false;
    }
    if (disturbed || seats_differ(roster, next)) {
        if (!disturbed && may_amend(member)) {
            next->amendment++;
        } else {
            begin_epoch(member, disturbed);
        }
        finish_seating(member);
        return true;
    }
    bool figures_differ = next->step != roster->step || next->spares != roster->spares ||
                          strcmp(next->stalled.text, roster->stalled.text) != 0;
    return next->minority != roster->minority || next->may_start_over != roster->may_start_over ||
           next->setbacks.crash_loops > roster->setbacks.crash_loops ||
           (next->setbacks.crash_loops > 0 && next->setbacks.call != roster->setbacks.call) ||
           (figures_differ &&
            rk_member_due(member, member->leadership.written_at + rk_member_timeout(member)));
}
