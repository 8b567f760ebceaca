/* Coordinates a call that the trainers run by NCCL, and puts its result in the journal.
 *
 * The world has one coordinator in each sidecar, for all its processes, which votes by small
 * allreduces. A group has one for each member, which votes as group_vote.h says. Every vote carries
 * the call's signature:
 *
 *   GATHERING --> (MAKING_ID) --> RUNNING --> the call is complete
 *       |            +------------+------> a trainer died, or NCCL failed: abort, and start over
 *       +--> some member has no NCCL: until the next epoch, calls are staged and go by TCP
 *
 * So no trainer enters NCCL before all have made the same call, and none sees a result before every
 * member holds it. A member whose trainers are still at work votes "not yet" ten times a second,
 * which is how it learns of a death elsewhere while they hang. A new epoch abandons it all. */
#pragma once

#include "config/settings.h"
#include "nccl/group_vote.h"
#include "telemetry/events.h"
#include "trainer/nccl_command.h"
#include "world/world_call.h"

typedef enum {
    RK_COORDINATOR_IDLE,
    RK_COORDINATOR_GATHERING,
    RK_COORDINATOR_MAKING_ID, /* the first rank makes a communicator's id */
    RK_COORDINATOR_RUNNING,
    RK_COORDINATOR_DONE /* a group's: the result waits for its member to take it */
} rk_coordinator_phase;

/* The members' votes are ORed. */
typedef struct {
    uint8_t needs_communicator;
    uint8_t not_yet;
    uint8_t trainer_lost;
    uint8_t nccl_failed;
    uint8_t id[RK_NCCL_ID_SIZE];
    rk_slot_set without_nccl;
} rk_nccl_vote;

/* The world's is {0}, with the first three fields set. */
typedef struct rk_nccl_coordinator {
    rk_world_call *call;
    const rk_settings *settings;
    rk_events *events;

    /* The world's heads a list of all. A group's lasts until the next epoch. */
    struct rk_nccl_coordinator *next;
    uint64_t communicators; /* the world's counts them for all */
    bool logged_staging;

    /* A group's alone. */
    struct rk_nccl_coordinator *world;
    uint32_t local; /* the member's process */
    rk_group_vote group_vote;

    rk_coordinator_phase phase;
    bool voting;
    bool staging;
    bool has_communicator;
    rk_command command;
    /* By process; a group's has only its member. The session that is in the communicator, or NULL
     * if that has ended. */
    rk_session *sessions[RK_MAX_PROCESSES];
    rk_nccl_command_state commands[RK_MAX_PROCESSES];

    rk_signature signature;
    uint8_t flags;
    rk_nccl_vote vote;
    rk_span result;
    int64_t began_at; /* the phase */
    int64_t vote_at;

    uint32_t failures; /* of NCCL in a row, with every trainer alive */
    rk_error failure;  /* what this member saw of the last, if anything */
} rk_nccl_coordinator;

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

/* Likewise for the groups, whose coordinators go on voting for a trainer that has died. Only while
 * the member is RK_LIVE. */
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
