/* The small steps that the follower, the leader and its decisions all take. */
#include "protocol/membership/member_state.h"

#include "base/text.h"

enum {
    SIDE_MEMORY_TIMEOUTS = 8
};

bool rk_member_due(rk_member *member, int64_t time) {
    if (time > member->now) {
        member->wake_at = RK_MIN(member->wake_at, time);
    }
    return time <= member->now;
}

void rk_member_hang_up(rk_member *member, uint64_t *link) {
    if (*link != 0) {
        member->actions.hang_up(member->actions.context, *link);
        *link = 0;
    }
}

bool rk_member_store_free(rk_member *member) {
    return !member->store_busy && rk_member_due(member, member->store_retry_at);
}

void rk_member_read(rk_member *member) {
    member->store_busy = true;
    member->actions.read_roster(member->actions.context);
}

void rk_member_write(rk_member *member) {
    RK_ASSERT(!member->store_busy && !member->must_read);
    member->store_busy = true;
    member->proposal.revision = member->view.roster.revision + 1;
    member->actions.write_roster(member->actions.context, &member->proposal);
}

void rk_member_note_minority(rk_member *member, uint32_t minority) {
    if (minority > 0) {
        member->side = minority;
        member->side_known_until = member->now + SIDE_MEMORY_TIMEOUTS * rk_member_timeout(member);
    }
}

/* A deadline that crossed a link differs a little each time, which is no news. */
void rk_member_choose_notice(rk_member *member) {
    const rk_notice *notice = rk_notice_sooner(&member->self.notice, &member->pod_notice);
    rk_notice *shown = &member->view.notice;
    if (strcmp(notice->source, shown->source) != 0 ||
        (notice->deadline_ms == 0) != (shown->deadline_ms == 0)) {
        *shown = *notice;
        member->view_changed = true;
    }
}

void rk_member_take_plan(rk_member *member, const rk_plan *plan) {
    rk_view *view = &member->view;
    int seat = rk_roster_find(&view->roster, view->incarnation);
    if (seat != RK_NO_SLOT && rk_plan_is_for(plan, &view->roster) &&
        !rk_plan_is_for(&view->plan, &view->roster)) {
        rk_plan_extract(&view->plan, plan, (uint32_t)seat);
        member->view_changed = true;
    }
}

void rk_member_take_hints(rk_member *member, const rk_leader_update *update) {
    if (!rk_hints_equal(&member->view.hints, &update->hints)) {
        member->view.hints = update->hints;
        member->view_changed = true;
    }
    if (update->pod_listed) {
        member->pod_notice = update->notice;
        rk_member_choose_notice(member);
    }
}

int64_t rk_backoff_ms(const rk_member *member, uint32_t tries) {
    enum {
        MOST_DOUBLINGS = 5 /* which make it a heartbeat timeout */
    };
    return tries < 2
               ? 0
               : rk_member_timeout(member) >> (MOST_DOUBLINGS - RK_MIN(tries - 2, MOST_DOUBLINGS));
}

void rk_evict(rk_member *member, uint32_t seat, rk_loss loss) {
    rk_slot *slot = &member->proposal.slots[seat];
    *slot = (rk_slot){.last_loss = loss, .losses = slot->losses};
}

bool rk_ring_is_live(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && peer->last.status.synced_epoch != roster->epoch) {
            return false;
        }
    }
    return roster->phase == RK_PHASE_RUNNING;
}

bool rk_plan_is_carried_out(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        if (peer && peer->last.status.synced_epoch != roster->epoch) {
            return false;
        }
    }
    return roster->phase == RK_PHASE_RUNNING && rk_plan_is_for(&member->leadership.plan, roster);
}

bool rk_has_heard_spares(rk_member *member) {
    return rk_member_due(member, member->leadership.since + rk_member_interval(member));
}

bool rk_in_touch(const rk_member *member, const rk_peer *peer) {
    return peer->heard && !peer->closed && peer->loss == RK_LOSS_NONE &&
           member->now - peer->heard_at < rk_member_timeout(member) / 2;
}

bool rk_end_job(rk_member *member, reknit_status failure, const char *reason) {
    rk_roster *next = &member->proposal;
    next->phase = failure == REKNIT_OK ? RK_PHASE_FINISHED : RK_PHASE_FAILED;
    next->failure = failure;
    rk_text_copy(next->reason, sizeof next->reason, reason);
    if (failure == REKNIT_FAILED && next->setbacks.reason[0]) {
        rk_text_append(next->reason, sizeof next->reason, ". Before that, %s",
                       next->setbacks.reason);
    }
    next->stalled = (rk_slot_set_text){""};
    return true;
}
