/* The two messages of a control link. Each holds the sender's whole state, but for the seats of
 * the roster that the receiver has already. Members share no clock, so a notice's deadline travels
 * as the time that is left. */
#pragma once

#include "protocol/recovery/view.h"
#include "protocol/roster_changes.h"

/* From a member to its leader, at each change and at least five times a heartbeat timeout. */
typedef struct {
    rk_identity identity;
    int index;                /* the slot that it would like, or RK_NO_SLOT */
    uint64_t revision;        /* of its roster */
    uint64_t epoch;           /* of its roster */
    uint64_t missed_revision; /* the newest that it could not make from a delta */
    bool overdue;             /* it has waited out the rejoin timeout */
    bool pod_gone;            /* it has outlived its pod, and will neither lead nor take a slot */
    rk_notice notice;         /* that the pod has had itself */
    rk_progress progress;
    rk_member_status status;
} rk_heartbeat;

/* From the leader: in answer to each heartbeat, at each change, and to make itself known. */
typedef struct {
    uint64_t leader;   /* its incarnation */
    uint32_t minority; /* as in the roster, but known before the store takes it */
    bool degraded;     /* a member is missing or late */
    rk_leader_hints hints;
    bool pod_listed; /* so `notice` is what the list of pods has for this member */
    rk_notice notice;
    rk_roster *roster;     /* NULL if the member has it */
    rk_roster_delta delta; /* if it is known, only these seats of the roster are sent */
    rk_plan *plan;         /* the member's share; NULL if there is none, or it was sent before */
} rk_leader_update;

void rk_heartbeat_encode(const rk_heartbeat *heartbeat, int64_t now, rk_buffer *buffer);
REKNIT_MUST_USE bool rk_heartbeat_decode(rk_heartbeat *heartbeat, int64_t now, const void *bytes,
                                         size_t length);

void rk_update_encode(const rk_leader_update *update, int64_t now, rk_buffer *buffer);

/* The update's pointers, if set, are to `roster` and `plan`, which the caller frees. A delta is
 * applied to `held`, and its seats are not listed. If the outcome has the wrong hash, the update
 * has no roster, and only the revision in `roster` is of use. */
REKNIT_MUST_USE bool rk_update_decode(rk_leader_update *update, const rk_roster *held,
                                      rk_roster *roster, rk_plan *plan, int64_t now,
                                      const void *bytes, size_t length);
