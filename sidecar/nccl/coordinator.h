/* Coordinates a call that the trainers run by NCCL, and puts its result in the journal. The rules
 * are in protocol/nccl_vote.h; this carries the ballots, and commands the trainers.
 *
 * The world has one coordinator in each sidecar, for all its processes, which votes by small
 * allreduces. A group has one for each member, which votes as group_vote.h says. Every ballot
 * carries the call's signature. A new epoch abandons it all. */
#pragma once

#include "config/settings.h"
#include "nccl/group_vote.h"
#include "protocol/nccl_vote.h"
#include "telemetry/events.h"
#include "trainer/nccl_command.h"
#include "world/world_call.h"

/* The world's is {0}, with the first three fields set. */
typedef struct rk_nccl_coordinator {
    rk_world_call *call;
    const rk_settings *settings;
    rk_events *events;

    /* The world's heads a list of all. A group's lasts until the next epoch. */
    struct rk_nccl_coordinator *next;
    uint64_t communicators; /* the world's counts them for all */
    uint64_t votes;         /* and these too */
    bool logged_staging;

    /* A group's alone. */
    struct rk_nccl_coordinator *world;
    uint32_t local; /* the member's process */
    rk_group_vote group_vote;

    rk_nccl_voter voter; /* a group's result waits in DONE for its member to take it */
    bool voting;
    bool is_running; /* the trainers have been told to run the call, and not to abort it */
    bool staging;    /* until the next epoch */
    rk_command command;
    /* By process; a group's has only its member. The session that is in the communicator, or NULL
     * if that has ended. */
    rk_session *sessions[RK_MAX_PROCESSES];
    rk_nccl_command_state commands[RK_MAX_PROCESSES];

    rk_signature signature;
    uint8_t flags;
    rk_span result;
    rk_signature offered[RK_QUEUE_SLOTS]; /* the resident calls that the ballot is for */
    rk_error failure;                     /* what this member saw of NCCL's last, if anything */
} rk_nccl_coordinator;

static inline uint32_t rk_coordinator_processes(const rk_nccl_coordinator *coordinator) {
    return coordinator->world ? 1 : coordinator->call->recovery->processes;
}

static inline uint32_t rk_coordinator_ranks(const rk_nccl_coordinator *coordinator) {
    return coordinator->world ? coordinator->group_vote.size
                              : coordinator->call->size * rk_coordinator_processes(coordinator);
}

/* ---- These take the world's coordinator ---- */

/* For when every process has come to the journal's end. Sets *ordinary if the call is on the host,
 * or has been staged there, and else starts on it. */
REKNIT_MUST_USE reknit_status rk_coordinator_offer(rk_nccl_coordinator *coordinator,
                                                   rk_session *const *sessions, uint8_t flags,
                                                   bool *ordinary, rk_error *error);

/* Does what can be done without waiting, and sets *moved if that was anything. The recovery state
 * shows when the call is complete. */
REKNIT_MUST_USE reknit_status rk_coordinator_drive(rk_nccl_coordinator *coordinator, bool *moved,
                                                   rk_error *error);

/* Likewise for the groups, whose coordinators go on voting for a trainer that has died, and for
 * what the world's does between calls. Only while the member is RK_LIVE. */
REKNIT_MUST_USE reknit_status rk_coordinator_drive_groups(rk_nccl_coordinator *world, bool *moved,
                                                          rk_error *error);

/* Raises every abort flag, and forgets the epoch's communicators. */
void rk_coordinator_abandon(rk_nccl_coordinator *coordinator);

/* The session has ended. Its coordinators vote that a trainer was lost. */
void rk_coordinator_forget(rk_nccl_coordinator *world, const rk_session *session);

/* Shortens a poll's timeout to the next vote. */
int64_t rk_coordinator_timeout(const rk_nccl_coordinator *coordinator, int64_t timeout_ms);

/* One that is busy with a call, or NULL. */
const rk_nccl_coordinator *rk_coordinator_at_work(const rk_nccl_coordinator *world);

/* This process's coordinator in the group that `wanted` describes, set to vote on its subject. NULL
 * if the process may have no more communicators. It is valid until the next epoch. */
rk_nccl_coordinator *rk_coordinator_of_group(rk_nccl_coordinator *world, uint32_t local,
                                             const rk_group_vote *wanted);

/* ---- And these a group's ---- */

/* Starts on the next call of its one session, unless it is busy. */
void rk_coordinator_gather(rk_nccl_coordinator *coordinator, rk_session *const *sessions);

/* The call has been completed in another way. Accepts NULL. */
void rk_coordinator_give_up(rk_nccl_coordinator *coordinator);

/* Once it is DONE. The span is then the caller's. */
rk_span rk_coordinator_take_result(rk_nccl_coordinator *coordinator);
