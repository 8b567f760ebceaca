/* A follower sends heartbeats, and takes over from a leader that stops answering them.
 *
 * It never hangs up on the roster's leader, which would read that as its death. And a take-over
 * evicts nobody: a member that is itself cut off must not be able to harm the job. */
#include <string.h>

#include "protocol/member_state.h"

enum {
    FIRST_BACKOFF_MS = 10,
    TURN_MS = 25, /* between members that would take over, so that they seldom race */
    LAST_TURN = 20,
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
    if (member->follower.link != 0) {
        member->actions.hang_up(member->actions.context, member->follower.link);
        member->follower.link = 0;
    }
}

void rk_follower_answered(rk_member *member, const rk_directive *directive) {
    rk_follower *follower = &member->follower;
    follower->answered = true;
    follower->dropped = follower->leader_dead = false;
    follower->heard_at = member->now;
    follower->backoff_ms = FIRST_BACKOFF_MS;
    follower->leader_troubled = directive->troubled;
    rk_member_note_minority(member, directive->minority);
}

static int64_t after_backoff(rk_member *member) {
    rk_follower *follower = &member->follower;
    int64_t time = member->now + follower->backoff_ms;
    follower->backoff_ms = RK_MIN(follower->backoff_ms * 3 / 2, rk_member_interval(member));
    return time;
}

void rk_follower_mourn(rk_member *member) {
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
            rk_follower_mourn(member);
        }
        follower->dial_at = after_backoff(member);
    }
    follower->link = 0;
    follower->answered = false;
}

bool rk_follower_troubled(const rk_member *member) {
    return member->follower.leader_troubled ||
           member->now - member->follower.heard_at > rk_member_timeout(member);
}

static void send_heartbeat(rk_member *member) {
    rk_follower *follower = &member->follower;
    bool new_link = follower->link == 0 && rk_member_due(member, follower->dial_at);
    if (new_link) {
        follower->link = member->actions.dial(member->actions.context, &member->view.roster.leader);
    }
    if (follower->link != 0 &&
        (new_link || member->self_changed || rk_member_due(member, follower->heartbeat_at))) {
        rk_buffer_clear(&member->outgoing);
        rk_heartbeat_encode(&member->self, member->now, &member->outgoing);
        member->actions.send(member->actions.context, follower->link, member->outgoing.data,
                             member->outgoing.length);
        follower->heartbeat_at = member->now + rk_member_interval(member);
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

static int64_t takeover_time(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    const rk_follower *follower = &member->follower;
    if (roster->leader.incarnation == 0) {
        return member->now;
    }
    int slot = rk_roster_find(roster, member->view.incarnation);
    uint64_t turn =
        slot == RK_NO_SLOT ? roster->slot_count + member->view.incarnation % 4 : (uint64_t)slot;
    int64_t stagger = (int64_t)RK_MIN(turn, LAST_TURN) * TURN_MS;
    if (follower->leader_dead) {
        return follower->dead_at + stagger;
    }
    /* The extra interval lets a leader that has lost only this member evict it first. */
    int64_t timeouts = should_hold_back(member) ? RK_LONG_PATIENCE_TIMEOUTS : 1;
    return follower->heard_at + timeouts * rk_member_timeout(member) + rk_member_interval(member) +
           stagger;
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
        send_heartbeat(member);
    }
    if (!rk_member_store_free(member)) {
        return;
    }
    /* One that is on its way out would only have to be replaced again. */
    bool leaving =
        member->self.pod_gone || (!member->seated && member->view.notice.deadline_ms != 0);
    bool take_over = !leaving && rk_member_due(member, takeover_time(member));
    bool in_doubt = follower->dropped || (follower->link == 0 && !follower->answered) ||
                    rk_member_due(member, follower->heard_at + 2 * rk_member_interval(member));
    if (take_over && member->just_read && !member->must_read) {
        claim(member);
    } else if (take_over || (in_doubt && rk_member_due(member, follower->read_at))) {
        follower->read_at = after_backoff(member);
        rk_member_read(member);
    }
}
