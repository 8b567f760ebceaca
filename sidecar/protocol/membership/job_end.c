/* When the job is over, and why. */
#include <inttypes.h>

#include "base/text.h"
#include "protocol/membership/decision.h"

enum {
    MOST_NAMED = 8,
    /* A shorter wait is not worth telling of, nor is each pod of a large job as it arrives. */
    LONG_WAIT_MS = 10000,
};

static const char *what_it_lacks(const rk_member *member, const rk_member_status *status) {
    if (rk_is_reading_disk(&member->view.roster, &member->view.plan, status)) {
        return "is still reading checkpoint-dir";
    }
    return status->has_trainer ? NULL : "has no trainer";
}

static const char *what_is_missing(rk_member *member, uint32_t slot, const rk_peer *const *chosen) {
    const rk_roster *roster = &member->view.roster;
    if (roster->slots[slot].member.incarnation == 0) {
        return chosen[slot] || roster->slots[slot].dropped ? NULL : "has no worker";
    }
    if (!member->leading) {
        const rk_member_status *own = &member->self.status;
        if (roster->slots[slot].member.incarnation == member->view.incarnation) {
            return what_it_lacks(member, own);
        }
        return own->link_broken && own->broken_seat == slot ? "cannot be reached" : NULL;
    }
    const rk_peer *peer = member->peers.seats[slot];
    if (!rk_in_touch(member, peer)) {
        return "does not answer";
    }
    /* It is waited for if nobody else has the job's state. */
    const rk_peer *handover_seat = member->peers.seats[roster->slot_count + slot];
    if (handover_seat && rk_roster_handover_seat(roster, slot)->retiring &&
        !rk_in_touch(member, handover_seat)) {
        return "has a retiring worker that does not answer";
    }
    return what_it_lacks(member, &peer->last.status);
}

void rk_hint_at_wait(rk_member *member, rk_leader_hints *hints) {
    const rk_roster *roster = &member->view.roster;
    rk_leadership *leadership = &member->leadership;
    if (roster->phase == RK_PHASE_RUNNING || member->waited_ms < LONG_WAIT_MS) {
        return;
    }
    if (member->now < leadership->awaited_at + LONG_WAIT_MS) {
        hints->awaited = leadership->hints.awaited;
        return;
    }
    leadership->awaited_at = member->now;
    const rk_peer *chosen[RK_MAX_WORKERS] = {0};
    rk_slot_set empty = rk_empty_slots(roster);
    rk_choose_anybody(member, &empty, chosen);
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        if (rk_slot_set_has(&empty, slot) && !chosen[slot]) {
            rk_slot_set_add(&hints->awaited, slot);
        }
    }
}

void rk_describe_wait(rk_member *member, char *text, size_t size) {
    const rk_roster *roster = &member->view.roster;
    const rk_peer *chosen[RK_MAX_WORKERS] = {0};
    if (member->leading) {
        rk_slot_set empty = rk_empty_slots(roster);
        rk_choose_anybody(member, &empty, chosen);
    }
    text[0] = '\0';
    rk_text_append(text, size, "the ring was not whole within the rejoin-timeout of %s",
                   rk_text_duration(member->config.rejoin_timeout_ms).text);
    uint32_t missing = 0;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const char *what = what_is_missing(member, slot, chosen);
        if (what && ++missing <= MOST_NAMED) {
            rk_text_append(text, size, "%s slot %" PRIu32 " %s", missing > 1 ? "," : ":", slot,
                           what);
        }
    }
    if (missing > MOST_NAMED) {
        rk_text_append(text, size, ", and so for %" PRIu32 " more", missing - MOST_NAMED);
    }
    if (!member->leading && roster->leader.incarnation != 0 && rk_follower_degraded(member)) {
        bool silent = member->now - member->follower.heard_at > rk_member_timeout(member);
        rk_text_append(text, size, "; the leader, %s, %s", roster->leader.pod,
                       silent ? "does not answer" : "does not hear every worker");
    } else if (member->scan.state == RK_SCAN_ASKED) {
        rk_text_append(text, size, "; checkpoint-dir is slow or hung");
    } else if (missing == 0 && !member->store_error.text[0]) {
        rk_text_append(text, size, ": its workers or their links kept failing");
    }
    if (member->store_error.text[0]) {
        rk_text_append(text, size, "; %s", member->store_error.text);
    }
}

static bool trains(const rk_member *member, const rk_peer *peer) {
    return (uint32_t)peer->seat < member->view.roster.slot_count;
}

/* Once the job runs, only those who train speak for it. */
static bool has_a_say(const rk_member *member, const rk_peer *peer, rk_seat_counts count) {
    return trains(member, peer) ||
           (rk_in_touch(member, peer) && (member->view.roster.epoch == 0 || count.in_touch == 0));
}

bool rk_decide_end(rk_member *member, rk_seat_counts count) {
    /* A bystander's wait says nothing of a running job until its members have had time to answer,
     * or to take the lead back. */
    bool abandoned = member->view.roster.phase != RK_PHASE_RUNNING ||
                     member->now - member->leadership.since >
                         (RK_LONG_PATIENCE_TIMEOUTS + 2) * rk_member_timeout(member);
    const rk_peer *failed = NULL;
    bool overdue = false;
    for (size_t i = 0; i < member->peers.count; i++) {
        const rk_peer *peer = member->peers.all[i];
        if (trains(member, peer) && peer->last.status.finalized) {
            return rk_end_job(member, REKNIT_OK, "");
        }
        if (has_a_say(member, peer, count)) {
            failed = peer->last.status.failure != REKNIT_OK ? peer : failed;
            bool waits = peer->last.status.failure == REKNIT_OK;
            overdue |= peer->last.overdue && (trains(member, peer) || (abandoned && waits));
        }
    }
    if (failed && (trains(member, failed) || member->view.roster.epoch == 0)) {
        return rk_end_job(member, failed->last.status.failure, failed->last.status.reason);
    }
    if (overdue) {
        char reason[RK_ERROR_SIZE];
        rk_describe_wait(member, reason, sizeof reason);
        return rk_end_job(member, REKNIT_FAILED, reason);
    }
    return false;
}
