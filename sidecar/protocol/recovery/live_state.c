#include "protocol/recovery/live_state.h"

bool rk_recovery_loads_image(const rk_recovery *recovery) {
    const rk_journal_state *held = &recovery->held;
    return held->boundary && held->image == held->checkpoint &&
           held->done == rk_resume_position(held) && recovery->role == RK_ROLE_ACTIVE &&
           !recovery->in_flight;
}

static bool any_has_caught_up(const rk_recovery *recovery, uint32_t first, uint32_t end) {
    for (uint32_t local = first; local < end; local++) {
        if (recovery->cursors[local].waited_at != 0) {
            return true;
        }
    }
    return false;
}

bool rk_recovery_has_state(const rk_recovery *recovery) {
    return recovery->held.has_history &&
           (!recovery->held.boundary || rk_recovery_loads_image(recovery) ||
            any_has_caught_up(recovery, 0, recovery->processes));
}

void rk_recovery_add_image(rk_recovery *recovery, uint64_t step) {
    rk_journal_state *held = &recovery->held;
    RK_ASSERT(held->boundary);
    held->image = held->checkpoint;
    held->image_step = step;
    recovery->image_owners = held->local_owners;
    recovery->image_held = held->local_held;
}

void rk_recovery_drop_image(rk_recovery *recovery) {
    recovery->held.image = recovery->held.image_step = 0;
}

void rk_recovery_restored_boundary(rk_recovery *recovery) {
    recovery->held.boundary = true;
}

rk_lending rk_recovery_lending(const rk_recovery *recovery, uint64_t position, uint32_t *local) {
    bool any = *local == RK_ANY_LOCAL_RANK;
    uint32_t first = any ? 0 : *local;
    uint32_t end = any ? recovery->processes : RK_MIN(first + 1, recovery->processes);
    /* A retiring member takes no part in calls, so it may be stale. */
    bool may_lend = recovery->role == RK_ROLE_ACTIVE ||
                    (recovery->retiring_lends && recovery->held.done == position);
    if (!may_lend) {
        return RK_LENDS_NEVER;
    }
    for (uint32_t each = first; each < end; each++) {
        const rk_cursor *cursor = &recovery->cursors[each];
        if (cursor->waited_at == position && cursor->position == position) {
            *local = each;
            return RK_LENDS_NOW;
        }
    }
    return any_has_caught_up(recovery, first, end) || rk_recovery_loads_image(recovery)
               ? RK_LENDS_LATER
               : RK_LENDS_NEVER;
}

/* A retiring member that does not lend may leave at any moment, with no new epoch. */
static bool may_have_state(const rk_lender_search *search, const rk_roster *roster, uint32_t seat) {
    const rk_slot *holder = &roster->slots[seat];
    return holder->member.incarnation != 0 &&
           (seat < roster->slot_count || (holder->retiring && search->asks_retiring));
}

/* The borrower's own seat is among them, so there is one. */
static uint32_t seat_after(const rk_lender_search *search, const rk_roster *roster) {
    uint32_t seat = search->seat;
    do {
        seat = (seat + 1) % rk_roster_seats(roster);
    } while (!may_have_state(search, roster, seat));
    return seat;
}

rk_lender_search rk_lender_search_begin(const rk_recovery *recovery, const rk_roster *roster,
                                        uint32_t lane) {
    rk_lender_search search = {.seat = (uint32_t)recovery->seat,
                               .asks_retiring = recovery->retiring_lends};
    /* A neighbour in the pod lends without the network. */
    if (!any_has_caught_up(recovery, 0, recovery->processes)) {
        for (uint32_t step = 0; step <= lane; step++) {
            search.seat = seat_after(&search, roster);
        }
    }
    return search;
}

bool rk_lender_search_advance(rk_lender_search *search, const rk_roster *roster,
                              rk_lending answer) {
    search->refusals = answer == RK_LENDS_NEVER ? search->refusals + 1 : 0;
    if (answer == RK_LENDS_NOW) {
        return true;
    }
    search->seat = seat_after(search, roster);
    uint32_t seats = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        seats += may_have_state(search, roster, seat);
    }
    return search->refusals < seats;
}

void rk_recovery_found_no_lender(rk_recovery *recovery) {
    recovery->status.found_no_lender = true;
}
