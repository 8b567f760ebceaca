/* Whether the job's state would outlast the loss of some members. */
#include "protocol/membership/decision.h"

/* A retiring member's checkpoint is out of date once its successor has it. */
static bool has_current_state(const rk_member *member, const rk_peer *peer) {
    uint32_t slots = member->view.roster.slot_count;
    const rk_peer *holder = member->peers.seats[(uint32_t)peer->seat % slots];
    return peer->last.status.has_history &&
           (peer == holder || !holder || !holder->last.status.has_state);
}

bool rk_can_recover_without(const rk_member *member, const bool *going) {
    const rk_roster *roster = &member->view.roster;
    rk_slot_set needed = {0};
    rk_slot_set held = {0};
    bool has_state = false;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        if (!peer || !has_current_state(member, peer)) {
            continue;
        }
        /* One that goes may be the first to have told of a checkpoint that all have passed. */
        rk_slot_set_unite(&needed, &peer->last.status.local_owners);
        if (!going[seat] && rk_in_touch(member, peer)) {
            has_state |= peer->last.status.has_state;
            rk_slot_set_unite(&held, &peer->last.status.local_held);
        }
    }
    /* An elastic job's trainers do without a local part that is lost. */
    rk_slot_set_unite(&needed, &held);
    return has_state && (rk_roster_elastic(roster) || rk_slot_set_equal(&needed, &held));
}

bool rk_can_recover_without_seat(const rk_member *member, uint32_t seat) {
    bool going[RK_MAX_SEATS] = {0};
    going[seat] = true;
    return rk_can_recover_without(member, going);
}

/* One that was seated in this epoch can have nothing that it did not get from the others. */
bool rk_may_hold_state(const rk_member *member, const rk_peer *peer) {
    const rk_roster *roster = &member->view.roster;
    const rk_leadership *leadership = &member->leadership;
    const rk_slot *seat = &roster->slots[peer->seat];
    bool lost_anyway =
        leadership->planned_epoch == roster->epoch && leadership->plan_outcome == RK_PLAN_LOST;
    bool is_understudy = (uint32_t)peer->seat >= roster->slot_count && !seat->retiring;
    bool is_newcomer =
        seat->since_epoch == roster->epoch && peer->heard && !peer->last.status.has_history;
    return !lost_anyway && !is_understudy && !is_newcomer;
}
