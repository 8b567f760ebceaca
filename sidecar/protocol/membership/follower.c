/* A follower sends heartbeats, and takes over from a leader that stops answering them.
 *
 * Members take over in an order that all can read from the roster. The rest leave the store to the
 * first, the next leader, and dial it: either it soon answers as their leader, or it does not
 * pick up and the one after it is tried. Time only decides when one that stays silent is passed
 * over.
 *
 * A follower never hangs up on the roster's leader, which would read that as its death. And a
 * take-over evicts nobody: a member that is itself cut off must not be able to harm the job. */
#include <string.h>

#include "protocol/membership/member_state.h"

enum {
    FIRST_BACKOFF_MS = 10,
    EARLY_READERS = 8,
    NO_PLACE = RK_MAX_SEATS
};

void rk_follower_start(rk_member *member) {
    const rk_identity *leader = &member->view.roster.leader;
    int64_t now = member->now;
    member->follower = (rk_follower){
        .heard_at = now,
        .dead_at = now,
        .dial_at = now,
        .read_at = now,
        .backoff_ms = FIRST_BACKOFF_MS,
        .leader_dead = strcmp(leader->pod_uid, member->self.identity.pod_uid) == 0,
    };
}

void rk_follower_stop(rk_member *member) {
    rk_member_hang_up(member, &member->follower.link);
    rk_member_hang_up(member, &member->follower.next_leader_link);
}

void rk_follower_change_leader(rk_member *member) {
    rk_follower *follower = &member->follower;
    uint64_t link = 0;
    if (follower->next_leader == member->view.roster.leader.incarnation) {
        link = follower->next_leader_link;
        follower->next_leader_link = 0;
    }
    rk_follower_stop(member);
    rk_follower_start(member);
    follower->link = link;
}

void rk_follower_answered(rk_member *member, const rk_leader_update *update) {
    rk_follower *follower = &member->follower;
    rk_member_hang_up(member, &follower->next_leader_link);
    follower->next_leader_place = 0;
    follower->answered = follower->ever_answered = true;
    follower->dropped = follower->leader_dead = false;
    follower->heard_at = member->now;
    follower->backoff_ms = FIRST_BACKOFF_MS;
    follower->leader_degraded = update->degraded;
    rk_member_note_minority(member, update->minority);
}

static int64_t after_backoff(rk_member *member) {
    rk_follower *follower = &member->follower;
    int64_t time = member->now + follower->backoff_ms;
    follower->backoff_ms = RK_MIN(follower->backoff_ms * 3 / 2, rk_member_interval(member));
    return time;
}

void rk_follower_mark_leader_dead(rk_member *member) {
    if (!member->follower.leader_dead) {
        member->follower.leader_dead = true;
        member->follower.dead_at = member->now;
    }
}

void rk_follower_link_closed(rk_member *member) {
    rk_follower *follower = &member->follower;
    if (follower->answered) {
        follower->dropped = true;
        follower->dial_at = member->now;
    } else {
        /* It hung up, and now does not pick up. */
        if (follower->dropped) {
            rk_follower_mark_leader_dead(member);
        }
        follower->dial_at = after_backoff(member);
    }
    follower->link = 0;
    follower->answered = false;
}

void rk_follower_next_leader_link_closed(rk_member *member) {
    member->follower.next_leader_link = 0;
    member->follower.next_leader_place++;
}

bool rk_follower_degraded(const rk_member *member) {
    return member->follower.leader_degraded ||
           member->now - member->follower.heard_at > rk_member_timeout(member);
}

/* The take-over order goes through the slots twice, so that those who may have died with the
 * leader's node come last. NULL for a place that nobody has. */
static const rk_identity *in_takeover_order(const rk_roster *roster, uint32_t place) {
    const rk_identity *holder = &roster->slots[place % roster->slot_count].member;
    bool comes_last = strcmp(holder->node, roster->leader.node) == 0;
    bool follows = holder->incarnation != 0 && holder->incarnation != roster->leader.incarnation;
    return follows && comes_last == (place >= roster->slot_count) ? holder : NULL;
}

/* The first place from this one on that is ahead of the member's own, or NO_PLACE. */
static uint32_t next_ahead(const rk_member *member, uint32_t place) {
    const rk_roster *roster = &member->view.roster;
    for (; place < 2 * roster->slot_count; place++) {
        const rk_identity *holder = in_takeover_order(roster, place);
        if (holder) {
            return holder->incarnation == member->view.incarnation ? NO_PLACE : place;
        }
    }
    return NO_PLACE;
}

/* The next leader has a third of a timeout to itself, which a busy store needs. Later turns are
 * ever shorter, so that all come within one timeout. */
static int64_t wait_for_turn(const rk_member *member) {
    if (!member->seated && !member->follower.ever_answered) {
        return 0; /* the roster that a latecomer finds may be of a ring that is long gone */
    }
    int64_t ahead = 0;
    for (uint32_t place = member->follower.next_leader_place;
         (place = next_ahead(member, place)) != NO_PLACE; place++) {
        ahead++;
    }
    return rk_member_timeout(member) * ahead / (ahead + 2);
}

static bool dial_leader(rk_member *member) {
    rk_follower *follower = &member->follower;
    if (follower->link != 0 || !rk_member_due(member, follower->dial_at)) {
        return false;
    }
    follower->link = member->actions.dial(member->actions.context, &member->view.roster.leader);
    return true;
}

static bool dial_next_leader(rk_member *member) {
    rk_follower *follower = &member->follower;
    bool leaderless = follower->dropped || follower->leader_dead ||
                      rk_member_due(member, follower->heard_at + rk_member_timeout(member));
    uint32_t place = leaderless ? next_ahead(member, follower->next_leader_place) : NO_PLACE;
    if (follower->next_leader_link != 0 || place == NO_PLACE) {
        return false;
    }
    const rk_identity *next_leader = in_takeover_order(&member->view.roster, place);
    follower->next_leader = next_leader->incarnation;
    follower->next_leader_place = place;
    follower->next_leader_link = member->actions.dial(member->actions.context, next_leader);
    return true;
}

static void send_heartbeat(rk_member *member, uint64_t link) {
    if (link != 0) {
        rk_buffer_clear(&member->outgoing);
        rk_heartbeat_encode(&member->self, member->now, &member->outgoing);
        member->actions.send(member->actions.context, link, member->outgoing.data,
                             member->outgoing.length);
    }
}

static void keep_in_touch(rk_member *member) {
    rk_follower *follower = &member->follower;
    bool due = member->self_changed || rk_member_due(member, follower->heartbeat_at);
    if (due) {
        follower->heartbeat_at = member->now + rk_member_interval(member);
    }
    if (dial_leader(member) || due) {
        send_heartbeat(member, follower->link);
    }
    if (dial_next_leader(member) || due) {
        send_heartbeat(member, follower->next_leader_link);
    }
}

/* A member that is known to be on the small side of a partition, or was thrown out, lets the others
 * get on. Otherwise two sides would take the lead from each other for ever. */
static bool should_hold_back(const rk_member *member) {
    uint32_t leaders_side = member->view.roster.minority;
    if (member->now < member->side_known_until) {
        return leaders_side == 0 || leaders_side >= member->side;
    }
    return member->was_evicted && !member->seated;
}

static bool may_take_over(rk_member *member) {
    const rk_follower *follower = &member->follower;
    if (member->view.roster.leader.incarnation == 0) {
        return true;
    }
    /* The extra interval lets a leader that has lost only this member evict it first. */
    int64_t timeouts = should_hold_back(member) ? RK_LONG_PATIENCE_TIMEOUTS : 1;
    int64_t patience = timeouts * rk_member_timeout(member) + rk_member_interval(member);
    int64_t vacant_at = follower->leader_dead ? follower->dead_at : follower->heard_at + patience;
    return rk_member_due(member, vacant_at) &&
           rk_member_due(member, vacant_at + wait_for_turn(member));
}

/* Whether to look in the store for a newer leader. If a large ring all did so at once, the store
 * would send n rosters of n seats, so most wait until the next leader has had time to answer. */
static bool doubts_leader(rk_member *member) {
    int64_t heard_at = member->follower.heard_at;
    return rk_member_due(member, heard_at + 2 * rk_member_interval(member)) &&
           (!member->seated ||
            rk_roster_find(&member->view.roster, member->view.incarnation) < EARLY_READERS ||
            rk_member_due(member, heard_at + 2 * rk_member_timeout(member)));
}

static void claim(rk_member *member) {
    rk_roster *proposal = &member->proposal;
    rk_roster_copy(proposal, &member->view.roster);
    if (proposal->revision == 0) {
        rk_roster_resize(proposal, member->config.workers);
        proposal->policy = member->config.policy;
    }
    proposal->leader = member->self.identity;
    proposal->minority = 0;
    rk_member_write(member);
}

void rk_follower_advance(rk_member *member) {
    rk_follower *follower = &member->follower;
    if (rk_roster_ended(&member->view.roster)) {
        return;
    }
    if (member->view.roster.leader.incarnation != 0) {
        keep_in_touch(member);
    }
    if (!rk_member_store_free(member)) {
        return;
    }
    /* One that is on its way out would only have to be replaced again. */
    bool leaving =
        member->self.pod_gone || (!member->seated && member->view.notice.deadline_ms != 0);
    bool take_over = !leaving && may_take_over(member);
    bool unlinked = follower->link == 0 && follower->next_leader_link == 0;
    bool in_doubt = unlinked || doubts_leader(member);
    if (take_over && member->just_read && !member->must_read) {
        claim(member);
    } else if (take_over || (in_doubt && rk_member_due(member, follower->read_at))) {
        follower->read_at =
            unlinked ? after_backoff(member) : member->now + rk_member_interval(member);
        rk_member_read(member);
    }
}
