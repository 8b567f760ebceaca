/* Who is lost. */
#include "protocol/membership/decision.h"

enum {
    MINORITY_WAIT_TIMEOUTS = 2,
    LINK_FAILURE_TIMEOUTS = 5
};

/* Time for the death of a data link's other end to show on its control link. */
static int64_t death_shows_within(const rk_member *member) {
    return RK_MIN(100 + 2 * (int64_t)member->view.roster.slot_count, rk_member_timeout(member));
}

/* A link that closes proves nothing, and a dial that gets no answer is only silence. */
static rk_loss suspected_loss(rk_member *member, const rk_peer *peer) {
    if (peer->loss != RK_LOSS_NONE) {
        return peer->loss;
    }
    if (peer->refused) {
        return RK_LOSS_CLOSED;
    }
    bool silent = rk_member_due(member, peer->heard_at + rk_member_timeout(member));
    return silent ? RK_LOSS_SILENT : RK_LOSS_NONE;
}

/* A firewall refuses dials too, so that alone is no proof. A pod that ended before any list showed
 * it is missing from all later ones. */
static bool is_known_dead(rk_member *member, const rk_peer *peer) {
    int64_t timeout = rk_member_timeout(member);
    int64_t deadline = rk_peer_notice(peer)->deadline_ms;
    bool never_listed = peer->refused && member->leadership.listed && !peer->listed;
    return peer->loss != RK_LOSS_NONE ||
           (never_listed && rk_member_due(member, peer->heard_at + timeout)) ||
           (deadline != 0 && rk_member_due(member, deadline));
}

rk_seat_counts rk_count_seats(rk_member *member) {
    rk_seat_counts count = {0};
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer) {
            rk_loss loss = suspected_loss(member, peer);
            count.alive += loss == RK_LOSS_NONE || loss == RK_LOSS_SILENT;
            count.silent += loss == RK_LOSS_SILENT;
            count.in_touch += rk_in_touch(member, peer);
        }
    }
    for (uint32_t seat = 0; seat < rk_roster_seats(&member->view.roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        count.history_in_touch |=
            peer && rk_in_touch(member, peer) && peer->last.status.has_history;
    }
    return count;
}

/* Silence may be the leader's own fault. One that hears at most half says so in the roster, and
 * gives a better-placed member time to take over. One that hears nobody who could carry the job on
 * has nothing to gain, and waits for the rest or the deadline. */
bool rk_may_evict_the_silent(rk_member *member, rk_seat_counts count) {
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
        return (count.history_in_touch || member->view.roster.policy.has_checkpoint_dir) &&
               rk_member_due(member, leadership->stragglers_due);
    }
    /* When a partition heals, members come back one by one. */
    int64_t patience = leadership->minority ? timeout : rk_member_interval(member);
    leadership->stragglers_due = RK_MAX(leadership->stragglers_due, member->now + patience);
    if (count.history_in_touch) {
        return rk_member_due(member, leadership->minority_since + MINORITY_WAIT_TIMEOUTS * timeout);
    }
    /* The disk could carry it on, once a ring that lives has had ample time to take the lead back.
     */
    return member->view.roster.policy.has_checkpoint_dir &&
           rk_member_due(member,
                         leadership->minority_since + 2 * RK_LONG_PATIENCE_TIMEOUTS * timeout);
}

/* An evicted member drops its journal, so those that may only be cut off are waited for while the
 * rest cannot recover. The disk is the last resort, and leaves half of the time to replace them. */
static bool must_wait_for(rk_member *member, const rk_peer *peer, bool rest_can_recover) {
    if (rest_can_recover || is_known_dead(member, peer) || !rk_may_hold_state(member, peer)) {
        return false;
    }
    return !member->view.roster.policy.has_checkpoint_dir ||
           !rk_member_due(member, peer->heard_at + member->config.rejoin_timeout_ms / 2);
}

bool rk_evict_the_lost(rk_member *member, bool silent_too) {
    uint32_t seats = rk_roster_seats(&member->proposal);
    bool suspected[RK_MAX_SEATS] = {0};
    bool any_suspected = false;
    for (uint32_t seat = 0; seat < seats; seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        rk_loss loss = peer ? suspected_loss(member, peer) : RK_LOSS_NONE;
        suspected[seat] = loss != RK_LOSS_NONE && (loss != RK_LOSS_SILENT || silent_too);
        any_suspected |= suspected[seat];
    }
    bool rest_can_recover = any_suspected && rk_can_recover_without(member, suspected);
    bool any = false;
    for (uint32_t seat = 0; seat < seats; seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        bool in_handover_seat = seat >= member->proposal.slot_count;
        if (peer && suspected[seat] && !must_wait_for(member, peer, rest_can_recover)) {
            rk_loss loss = suspected_loss(member, peer);
            rk_evict(member, seat, loss);
            if (!in_handover_seat && loss != RK_LOSS_SILENT) {
                rk_count_loss(member, seat);
            }
            any |= !in_handover_seat;
        } else if (peer && in_handover_seat && peer->last.status.failure != REKNIT_OK) {
            rk_evict(member, seat, RK_LOSS_DISMISSED); /* its failure is not the job's */
        }
    }
    return any;
}

static bool link_failed_lately(const rk_member *member, const rk_peer *peer) {
    return peer->link_failed_epoch != 0 &&
           peer->link_failed_epoch + 1 >= member->view.roster.epoch &&
           member->now - peer->link_failed_at < LINK_FAILURE_TIMEOUTS * rk_member_timeout(member);
}

static void count_link_failure(const rk_member *member, rk_peer *peer) {
    uint64_t epoch = member->view.roster.epoch;
    if (peer->link_failed_epoch != epoch) {
        if (!link_failed_lately(member, peer)) {
            peer->link_failures_in_a_row = 0;
            peer->links_failing_since = member->now;
        }
        peer->link_failed_epoch = epoch;
        peer->link_failures++;
        peer->link_failures_in_a_row++;
    }
    peer->link_failed_at = member->now;
}

/* New links have not helped for as long as silence is borne, and the job can do without it. */
static bool may_go_for_its_links(const rk_member *member, const rk_peer *peer) {
    return peer->link_failed_epoch == member->view.roster.epoch &&
           peer->link_failures_in_a_row > 1 &&
           member->now - peer->links_failing_since >= rk_member_timeout(member) &&
           rk_can_recover_without_seat(member, (uint32_t)peer->seat);
}

/* Of two ends, the one with more failed links; failing that, the later comer. */
static bool more_to_blame(const rk_roster *roster, const rk_peer *a, const rk_peer *b) {
    if (a->link_failures != b->link_failures) {
        return a->link_failures > b->link_failures;
    }
    return roster->slots[a->seat].since_epoch >= roster->slots[b->seat].since_epoch;
}

/* The ring can do without the member of a hand-over seat, once that has passed on what it holds.
 * Returns whether the link is to be made again. */
static bool mend_handover_link(rk_member *member, rk_peer *peer) {
    uint32_t seat = (uint32_t)peer->seat;
    count_link_failure(member, peer);
    if (member->view.roster.slots[seat].retiring && !rk_ring_is_live(member) &&
        !may_go_for_its_links(member, peer)) {
        return true;
    }
    rk_evict(member, seat, RK_LOSS_LINK);
    return false;
}

/* A data link between two living members has failed. A new epoch makes it again, and if it keeps
 * failing, one of its ends must go. */
bool rk_mend_links(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_peer *const *seats = member->peers.seats;
    bool any = false;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        rk_peer *peer = seats[seat];
        uint32_t other = peer ? peer->last.status.broken_seat : 0;
        rk_peer *other_end = seats[other];
        /* It takes a later heartbeat to show that the other end did not just die. */
        if (!peer || peer->broken_epoch != roster->epoch ||
            peer->last.status.amendment != roster->amendment || !other_end ||
            other_end->heard_at <= peer->broken_at + death_shows_within(member) ||
            !rk_member_due(member, peer->broken_at +
                                       rk_backoff_ms(member, link_failed_lately(member, peer)
                                                                 ? peer->link_failures_in_a_row
                                                                 : 0))) {
            continue;
        }
        if (RK_MAX(seat, other) >= roster->slot_count) {
            any |= mend_handover_link(member, seat > other ? peer : other_end);
        } else {
            count_link_failure(member, peer);
            count_link_failure(member, other_end);
            any = true;
        }
    }
    const rk_peer *culprit = NULL;
    for (uint32_t slot = 0; any && slot < roster->slot_count; slot++) {
        const rk_peer *peer = seats[slot];
        if (peer && may_go_for_its_links(member, peer) &&
            (!culprit || more_to_blame(roster, peer, culprit))) {
            culprit = peer;
        }
    }
    if (culprit) {
        rk_evict(member, (uint32_t)culprit->seat, RK_LOSS_LINK);
    }
    return any;
}
