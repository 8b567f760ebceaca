/* Membership: one sidecar's part in keeping the roster, as a follower or as the leader.
 *
 * Tell it what happened, then call rk_member_advance, which acts. It has no I/O and no clock.
 *
 * Faults that it expects: any member stops or freezes at any time; a link stalls, in one direction
 * or both, or closes; the store is down, or slow, or applies a write that it reported as failed.
 * Safety rests on the store's compare-and-swap alone. Time only decides who is suspected. */
#pragma once

#include "protocol/recovery/view.h"

typedef struct {
    rk_identity identity;
    int index;        /* the slot that it would like, or RK_NO_SLOT */
    uint32_t workers; /* these two count only if this member writes the first roster */
    rk_policy policy;
    int64_t shrink_after_ms;
    int64_t heartbeat_timeout_ms;
    int64_t rejoin_timeout_ms;
    int64_t stall_timeout_ms; /* 0 for none */
    uint32_t processes;       /* in each worker; 0 stands for 1 */
} rk_member_config;

/* The member's actions. None may call back into the member. */
typedef struct {
    void *context;
    /* Links deliver in order. Their numbers, dialled or accepted, rise from 1. */
    uint64_t (*dial)(void *context, const rk_identity *member);
    void (*send)(void *context, uint64_t link, const void *bytes, size_t length);
    void (*hang_up)(void *context, uint64_t link);
    /* One of these two at a time, each answered in the end by its event below. */
    void (*read_roster)(void *context);
    void (*write_roster)(void *context, const rk_roster *roster);
    /* After `true`, only lists made since then may be passed to rk_member_pods. */
    void (*watch_pods)(void *context, bool wanted);
    /* One at a time, answered in the end by rk_member_scanned. */
    void (*scan_disk)(void *context, const rk_rollback *rollback);
    void (*view_changed)(void *context, const rk_view *view);
} rk_member_actions;

typedef struct rk_member rk_member;

rk_member *rk_member_create(const rk_member_config *config, const rk_member_actions *actions,
                            int64_t now);
void rk_member_destroy(rk_member *member);

void rk_member_message(rk_member *member, int64_t now, uint64_t link, const void *bytes,
                       size_t length);
void rk_member_link_closed(rk_member *member, int64_t now, uint64_t link);

/* The answers of the store, with the statuses of roster/store.h. `error` is read on failure. */
void rk_member_roster_read(rk_member *member, int64_t now, reknit_status status,
                           const rk_roster *roster, const rk_error *error);
void rk_member_roster_written(rk_member *member, int64_t now, reknit_status status,
                              const char *version);

/* What checkpoint-dir holds. `error` is read on failure, which ends the job. */
void rk_member_scanned(rk_member *member, reknit_status status, const rk_disk_scan *scan,
                       const rk_error *error);

/* All the job's pods that are alive, sorted by UID. */
void rk_member_pods(rk_member *member, const rk_pod *pods, size_t count);

/* The most pressing notice that the pod has had itself, at each change. */
void rk_member_notice(rk_member *member, const rk_notice *notice);

/* From recovery, at each change. One for an earlier incarnation is ignored. */
void rk_member_set_status(rk_member *member, const rk_member_status *status);

/* From recovery, now and then, and before any status that follows it. */
void rk_member_progress(rk_member *member, const rk_progress *progress);

/* Returns the time at which to call it again, if nothing happens before. */
int64_t rk_member_advance(rk_member *member, int64_t now);
