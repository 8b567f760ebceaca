/* The inside of a member, shared by member.c, follower.c, leader.c and those of decision.h. */
#pragma once

#include "protocol/membership/control_codec.h"
#include "protocol/membership/member.h"
#include "protocol/membership/peers.h"

enum {
    /* Long enough for a minority leader to wait out its two timeouts and act. */
    RK_LONG_PATIENCE_TIMEOUTS = 5
};

typedef struct {
    uint64_t link; /* to the leader; 0 if there is none */
    bool answered; /* on this link */
    bool ever_answered;
    bool dropped; /* a link on which the leader had answered has closed */
    bool leader_dead;
    int64_t heard_at; /* or when this leader became known */
    int64_t dead_at;
    int64_t dial_at;
    int64_t heartbeat_at;
    int64_t read_at;
    int64_t backoff_ms;
    bool leader_degraded;
    uint64_t next_leader_link;  /* to the member that is to take over; 0 if there is none */
    uint64_t next_leader;       /* its incarnation */
    uint32_t next_leader_place; /* in the take-over order; those before it did not pick up */
} rk_follower;

typedef struct {
    int64_t since;
    uint64_t first_revision;
    int64_t read_at;
    int64_t written_at;
    uint32_t minority;
    int64_t minority_since; /* from when the store has shown it, with no outage */
    int64_t stragglers_due; /* a majority that has only just gathered waits for the rest */
    rk_plan plan;
    uint64_t planned_epoch;
    int64_t planned_at;
    rk_plan_outcome plan_outcome;
    rk_error plan_error;
    bool listed;        /* the pods, so their notices are known */
    int64_t awaited_at; /* when hints.awaited was last worked out */
    bool job_deleted;
    bool wants_hold;
    rk_leader_hints hints;
    uint32_t arrivals; /* candidates, and when their number last rose or a slot fell empty */
    int64_t arrived_at;
    int64_t whole_at; /* when no slot was last seen to be empty */
} rk_leadership;

typedef struct {
    enum {
        RK_SCAN_NONE,
        RK_SCAN_ASKED,
        RK_SCAN_ANSWERED
    } state;
    uint64_t epoch; /* it serves only the epoch and the leadership that asked */
    uint64_t first_revision;
    reknit_status status;
    rk_disk_scan found;
    rk_error error;
} rk_scan_request;

struct rk_member {
    rk_member_config config;
    rk_member_actions actions;
    int64_t now;
    int64_t wake_at;

    rk_view view;
    bool view_changed;
    rk_heartbeat self;
    bool self_changed;
    bool seated; /* in a slot, and not in a hand-over seat */
    rk_notice pod_notice;
    bool was_evicted;
    bool setup_failed; /* it failed as an understudy, and would do so again */

    bool store_busy;
    bool must_read; /* before any write, as the store may have moved on */
    bool just_read; /* so the roster may be claimed */
    int64_t store_retry_at;
    int64_t store_backoff_ms;
    rk_error store_error; /* empty while the store answers */
    rk_roster proposal;

    rk_scan_request scan;

    int64_t waited_ms; /* in trouble, since the last progress */

    /* How many members this side of a partition has, if it was lately found to be a minority. */
    uint32_t side;
    int64_t side_known_until;

    bool leading;
    rk_follower follower;
    rk_leadership leadership;
    rk_peers peers; /* kept while following too: others may learn of a claim before its author */
    rk_roster_changes changes; /* since just before it began to lead */
    rk_buffer outgoing;
};

static inline int64_t rk_member_timeout(const rk_member *member) {
    return member->config.heartbeat_timeout_ms;
}

static inline int64_t rk_member_interval(const rk_member *member) {
    return rk_member_timeout(member) / 5;
}

/* True once `time` has come. Until then, it sees that the member is advanced at that time. */
bool rk_member_due(rk_member *member, int64_t time);

/* Leaves `link` 0, which it may be already. */
void rk_member_hang_up(rk_member *member, uint64_t *link);

bool rk_member_store_free(rk_member *member);
void rk_member_read(rk_member *member);

/* Writes member->proposal, a changed copy of the roster. */
void rk_member_write(rk_member *member);

void rk_member_take_plan(rk_member *member, const rk_plan *plan);
void rk_member_take_hints(rk_member *member, const rk_leader_update *update);
void rk_member_note_minority(rk_member *member, uint32_t minority);
void rk_member_choose_notice(rk_member *member);

/* For a leader. */

/* How long to wait before the next try, after this many that got nowhere. */
int64_t rk_backoff_ms(const rk_member *member, uint32_t tries);

void rk_evict(rk_member *member, uint32_t seat, rk_loss loss);

/* Every member that trains has made this epoch's transfers. */
bool rk_ring_is_live(const rk_member *member);

/* And so has every member of a hand-over seat, for the newest amendment too. */
bool rk_plan_is_carried_out(const rk_member *member);

/* False while a new leader may not have. */
bool rk_has_heard_spares(rk_member *member);

/* Stricter than not being suspected: members that were cut off together time out one by one. */
bool rk_in_touch(const rk_member *member, const rk_peer *peer);

/* Proposes the job's end, and returns true. */
bool rk_end_job(rk_member *member, reknit_status failure, const char *reason);

void rk_follower_start(rk_member *member);
void rk_follower_stop(rk_member *member);
void rk_follower_change_leader(rk_member *member);
void rk_follower_answered(rk_member *member, const rk_leader_update *update);
void rk_follower_mark_leader_dead(rk_member *member); /* the leader is known to be dead */
void rk_follower_link_closed(rk_member *member);
void rk_follower_next_leader_link_closed(rk_member *member);
void rk_follower_advance(rk_member *member);
bool rk_follower_degraded(const rk_member *member);

void rk_leader_start(rk_member *member, uint64_t predecessor);
void rk_leader_stop(rk_member *member);
void rk_leader_advance(rk_member *member);
bool rk_leader_degraded(const rk_member *member);
