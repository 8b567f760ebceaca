/* The roster that a leader wants. It is worked out afresh before each write, so that one write
 * carries every change, and a member that was heard again during an outage stays. */
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "protocol/environment.h"
#include "protocol/member_state.h"

enum {
    MINORITY_WAIT_TIMEOUTS = 2,
    STEP_PERIOD_TIMEOUTS = 1,
    STRIKE_TIMEOUTS = 5,
    MOST_NAMED = 8
};

/* Time for a member whose link was reset to dial again. All of them may have to at once. */
static int64_t redial_grace(const rk_member *member) {
    return RK_MIN(100 + 2 * (int64_t)member->view.roster.slot_count, rk_member_timeout(member));
}

static rk_loss suspicion(rk_member *member, const rk_peer *peer) {
    if (peer->loss != RK_LOSS_NONE) {
        return peer->loss;
    }
    if (peer->closed && rk_member_due(member, peer->closed_at + redial_grace(member))) {
        return RK_LOSS_CLOSED;
    }
    bool silent = rk_member_due(member, peer->heard_at + rk_member_timeout(member));
    return silent ? RK_LOSS_SILENT : RK_LOSS_NONE;
}

/* Stricter than not being suspected: members that were cut off together time out one by one. */
static bool in_touch(const rk_member *member, const rk_peer *peer) {
    return peer->heard && !peer->closed && peer->loss == RK_LOSS_NONE &&
           member->now - peer->heard_at < rk_member_timeout(member) / 2;
}

typedef struct {
    uint32_t alive; /* not known to be dead */
    uint32_t in_touch;
    uint32_t silent;
    bool history_in_touch;
} census;

static census count_seats(rk_member *member) {
    census count = {0};
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer) {
            rk_loss loss = suspicion(member, peer);
            count.alive += loss == RK_LOSS_NONE || loss == RK_LOSS_SILENT;
            count.silent += loss == RK_LOSS_SILENT;
            count.in_touch += in_touch(member, peer);
            count.history_in_touch |= in_touch(member, peer) && peer->last.standing.has_history;
        }
    }
    return count;
}

/* Silence may be the leader's own fault. One that hears at most half says so in the roster, and
 * gives a better-placed member time to take over. One that hears nobody who could carry the job on
 * has nothing to gain, and waits for the rest or the deadline. */
static bool may_evict_the_silent(rk_member *member, census count) {
    rk_leadership *leadership = &member->leadership;
    int64_t timeout = rk_member_timeout(member);
    bool majority = 2 * count.in_touch > count.alive;
    bool settled = rk_member_due(member, leadership->since + timeout);
    leadership->minority = count.silent > 0 && !majority && settled ? RK_MAX(count.in_touch, 1) : 0;
    rk_member_note_minority(member, leadership->minority);
    if (leadership->minority == 0 || member->view.roster.minority == 0) {
        leadership->minority_since = member->now;
    }
    if (majority) {
        return count.history_in_touch && rk_member_due(member, leadership->stragglers_due);
    }
    /* When a partition heals, members come back one by one. */
    int64_t patience = leadership->minority ? timeout : rk_member_interval(member);
    leadership->stragglers_due = RK_MAX(leadership->stragglers_due, member->now + patience);
    return count.history_in_touch &&
           rk_member_due(member, leadership->minority_since + MINORITY_WAIT_TIMEOUTS * timeout);
}

static void evict(rk_roster *next, uint32_t slot, rk_loss loss) {
    next->slots[slot] = (rk_slot){.last_loss = loss};
}

static bool evict_the_lost(rk_member *member, bool silent_too) {
    bool any = false;
    for (uint32_t slot = 0; slot < member->proposal.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        rk_loss loss = peer ? suspicion(member, peer) : RK_LOSS_NONE;
        if (loss != RK_LOSS_NONE && (loss != RK_LOSS_SILENT || silent_too)) {
            evict(&member->proposal, slot, loss);
            any = true;
        }
    }
    return any;
}

static void strike(const rk_member *member, rk_peer *peer) {
    uint64_t epoch = member->view.roster.epoch;
    if (peer->struck_epoch != epoch) {
        bool lately = member->now - peer->struck_at < STRIKE_TIMEOUTS * rk_member_timeout(member);
        peer->struck_twice = peer->struck_epoch != 0 && peer->struck_epoch + 1 == epoch && lately;
        peer->struck_epoch = epoch;
        peer->strikes++;
    }
    peer->struck_at = member->now;
}

/* Of two ends, the one with more failed links; failing that, the later comer. */
static bool more_to_blame(const rk_roster *roster, const rk_peer *a, const rk_peer *b) {
    if (a->strikes != b->strikes) {
        return a->strikes > b->strikes;
    }
    return roster->slots[a->slot].since_epoch >= roster->slots[b->slot].since_epoch;
}

/* A data link between two living members has failed. A new epoch makes it again, and if it soon
 * fails in that one too, one of its ends must go. */
static bool mend_links(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_peer *const *seats = member->peers.seats;
    bool any = false;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        rk_peer *peer = seats[slot];
        uint32_t other = peer->last.standing.broken_slot;
        /* It takes a later heartbeat to show that the other end did not just die. */
        if (peer->broken_epoch == roster->epoch && other < roster->slot_count &&
            seats[other]->heard_at > peer->broken_at + redial_grace(member)) {
            strike(member, peer);
            strike(member, seats[other]);
            any = true;
        }
    }
    const rk_peer *culprit = NULL;
    for (uint32_t slot = 0; any && slot < roster->slot_count; slot++) {
        const rk_peer *peer = seats[slot];
        if (peer->struck_epoch == roster->epoch && peer->struck_twice &&
            (!culprit || more_to_blame(roster, peer, culprit))) {
            culprit = peer;
        }
    }
    if (culprit) {
        evict(&member->proposal, (uint32_t)culprit->slot, RK_LOSS_LINK);
    }
    return any;
}

static bool is_candidate(const rk_member *member, const rk_peer *peer) {
    const rk_roster *roster = &member->view.roster;
    const rk_standing *standing = &peer->last.standing;
    bool linked = peer->link != 0 || peer->last.identity.incarnation == member->view.incarnation;
    /* A heartbeat from an older epoch may be that of an incarnation since evicted. */
    return peer->slot == RK_NO_SLOT && peer->last.epoch == roster->epoch && linked &&
           in_touch(member, peer) && standing->has_trainer && standing->failure == REKNIT_OK &&
           (roster->epoch == 0 || strcmp(standing->environment, roster->environment) == 0);
}

/* Picks a candidate for each empty slot of `next`: the one with that index, else the longest
 * waiting. Returns how many slots are still empty. */
static uint32_t choose_candidates(const rk_member *member, const rk_roster *next,
                                  const rk_peer **chosen) {
    const rk_peers *peers = &member->peers;
    uint32_t empty = next->slot_count - rk_roster_seated(next);
    memset((void *)chosen, 0, next->slot_count * sizeof(rk_peer *));
    for (size_t i = 0; i < peers->count && empty > 0; i++) {
        uint32_t index = (uint32_t)peers->all[i]->last.index;
        if (index < next->slot_count && next->slots[index].member.incarnation == 0 &&
            !chosen[index] && is_candidate(member, peers->all[i])) {
            chosen[index] = peers->all[i];
            empty--;
        }
    }
    uint32_t slot = 0;
    for (size_t i = 0; i < peers->count && empty > 0; i++) {
        const rk_peer *peer = peers->all[i];
        uint32_t index = (uint32_t)peer->last.index;
        if ((index >= next->slot_count || chosen[index] != peer) && is_candidate(member, peer)) {
            while (chosen[slot] || next->slots[slot].member.incarnation != 0) {
                slot++;
            }
            chosen[slot] = peer;
            empty--;
        }
    }
    return empty;
}

static bool end_job(rk_member *member, reknit_status failure, const char *reason) {
    rk_roster *next = &member->proposal;
    next->phase = failure == REKNIT_OK ? RK_PHASE_FINISHED : RK_PHASE_FAILED;
    next->failure = failure;
    rk_text_copy(next->reason, sizeof next->reason, reason);
    return true;
}

/* The first ring waits for all of its members, and takes its environment from them. */
static reknit_status agree_on_environment(rk_roster *next, const rk_peer *const *chosen,
                                          rk_error *error) {
    const char *by_rank[RK_MAX_WORKERS] = {""};
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        by_rank[slot] = chosen[slot]->last.standing.environment;
    }
    RK_TRY(rk_environments_compare(by_rank, next->slot_count, error));
    rk_text_copy(next->environment, sizeof next->environment, by_rank[0]);
    return REKNIT_OK;
}

/* Gives the proposal a new epoch, if members were evicted or can be admitted. */
static bool change_slots(rk_member *member, census count, bool evicted) {
    const rk_roster *roster = &member->view.roster;
    rk_roster *next = &member->proposal;
    const rk_peer *chosen[RK_MAX_WORKERS];
    uint32_t empty = choose_candidates(member, next, chosen);
    /* Admitting only when that fills the ring keeps a mass loss to a few epochs. A leader that is
     * cut off from the job's state would only admit those who are cut off with it. */
    bool admit = empty == 0 && rk_roster_seated(next) < next->slot_count &&
                 (roster->epoch == 0 || count.history_in_touch);
    if (!admit && !evicted) {
        return false;
    }
    if (roster->epoch == 0) {
        rk_error error;
        reknit_status status = agree_on_environment(next, chosen, &error);
        if (status != REKNIT_OK) {
            return end_job(member, status, error.text);
        }
    }
    next->epoch++;
    bool whole = admit || rk_roster_seated(next) == next->slot_count;
    next->phase = whole ? RK_PHASE_RUNNING : RK_PHASE_PAUSED;
    next->recoveries += roster->epoch > 0 && whole;
    for (uint32_t slot = 0; admit && slot < next->slot_count; slot++) {
        if (chosen[slot]) {
            next->slots[slot].member = chosen[slot]->last.identity;
            next->slots[slot].since_epoch = next->epoch;
        }
    }
    return true;
}

static const char *what_is_missing(rk_member *member, uint32_t slot, const rk_peer *const *chosen) {
    const rk_roster *roster = &member->view.roster;
    if (roster->slots[slot].member.incarnation == 0) {
        return chosen[slot] ? NULL : "has no worker";
    }
    if (!member->leading) {
        const rk_standing *own = &member->self.standing;
        if (roster->slots[slot].member.incarnation == member->view.incarnation) {
            return own->has_trainer ? NULL : "has no trainer";
        }
        return own->link_broken && own->broken_slot == slot ? "cannot be reached" : NULL;
    }
    const rk_peer *peer = member->peers.seats[slot];
    if (!in_touch(member, peer)) {
        return "does not answer";
    }
    return peer->last.standing.has_trainer ? NULL : "has no trainer";
}

void rk_describe_wait(rk_member *member, char *text, size_t size) {
    const rk_roster *roster = &member->view.roster;
    const rk_peer *chosen[RK_MAX_WORKERS] = {0};
    if (member->leading) {
        choose_candidates(member, roster, chosen);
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
    if (!member->leading && roster->leader.incarnation != 0 && rk_follower_troubled(member)) {
        bool silent = member->now - member->follower.heard_at > rk_member_timeout(member);
        rk_text_append(text, size, "; the leader, %s, %s", roster->leader.pod,
                       silent ? "does not answer" : "does not hear every worker");
    } else if (missing == 0 && !member->store_error.text[0]) {
        rk_text_append(text, size, ": its workers or their links kept failing");
    }
    if (member->store_error.text[0]) {
        rk_text_append(text, size, "; %s", member->store_error.text);
    }
}

/* Once the job runs, only those who have a slot speak for it. */
static bool has_a_say(const rk_member *member, const rk_peer *peer, census count) {
    return peer->slot != RK_NO_SLOT ||
           (in_touch(member, peer) && (member->view.roster.epoch == 0 || count.in_touch == 0));
}

static bool decide_end(rk_member *member, census count) {
    /* A bystander's wait says nothing of a running job until its members have had time to answer,
     * or to take the lead back. */
    bool abandoned = member->view.roster.phase != RK_PHASE_RUNNING ||
                     member->now - member->leadership.since >
                         (RK_LONG_PATIENCE_TIMEOUTS + 2) * rk_member_timeout(member);
    const rk_peer *failed = NULL;
    bool overdue = false;
    for (size_t i = 0; i < member->peers.count; i++) {
        const rk_peer *peer = member->peers.all[i];
        if (peer->slot != RK_NO_SLOT && peer->last.standing.finalized) {
            return end_job(member, REKNIT_OK, "");
        }
        if (has_a_say(member, peer, count)) {
            failed = peer->last.standing.failure != REKNIT_OK ? peer : failed;
            overdue |= peer->last.overdue && (peer->slot != RK_NO_SLOT || abandoned);
        }
    }
    if (failed && (failed->slot != RK_NO_SLOT || member->view.roster.epoch == 0)) {
        return end_job(member, failed->last.standing.failure, failed->last.standing.reason);
    }
    if (member->leadership.plan_failure != REKNIT_OK) {
        return end_job(member, member->leadership.plan_failure, member->leadership.plan_error.text);
    }
    if (overdue) {
        char reason[RK_ERROR_SIZE];
        rk_describe_wait(member, reason, sizeof reason);
        return end_job(member, REKNIT_FAILED, reason);
    }
    return false;
}

bool rk_decide(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_roster *next = &member->proposal;
    census count = count_seats(member);
    bool silent_too = may_evict_the_silent(member, count);
    if (member->store_busy) {
        return false; /* the proposal may be on its way */
    }
    rk_roster_copy(next, roster);
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        next->step = RK_MAX(next->step, peer ? peer->last.step : 0);
    }
    if (decide_end(member, count)) {
        return true;
    }
    bool disturbed = evict_the_lost(member, silent_too);
    if (!disturbed && count.in_touch == roster->slot_count) {
        disturbed = mend_links(member);
    }
    next->minority = silent_too ? 0 : member->leadership.minority;
    int64_t step_time =
        member->leadership.written_at + STEP_PERIOD_TIMEOUTS * rk_member_timeout(member);
    return change_slots(member, count, disturbed) || next->minority != roster->minority ||
           (next->step != roster->step && rk_member_due(member, step_time));
}
