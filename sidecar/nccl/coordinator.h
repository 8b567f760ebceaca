/* Coordinates the calls that trainers run by NCCL, alike on every communicator. A coordinator is
 * one member of one communicator: it commands its trainers, and votes for them by the rules of
 * protocol/nccl_vote.h. The world has one in each sidecar, for all its processes, and a group has
 * one for each rank. A new epoch ends them all.
 *
 * world_call.h and group_call.h each bring calls to a coordinator, and log the results. */
#pragma once

#include "config/settings.h"
#include "nccl/vote_round.h"
#include "telemetry/events.h"
#include "trainer/nccl_command.h"

typedef struct rk_nccl_coordinator rk_nccl_coordinator;

/* All those of a sidecar. The caller sets the first six fields. */
typedef struct {
    rk_journal *journal;
    rk_recovery *recovery;
    const rk_roster *roster;
    rk_message_transport *transport;
    const rk_settings *settings;
    rk_events *events;

    rk_nccl_coordinator *first;
    uint64_t communicators;
    uint64_t votes;
    bool logged_staging;
} rk_coordinators;

/* What the log that a call's result goes to asks for. */
typedef struct {
    uint8_t flags;    /* to be ORed with the other members' */
    uint64_t heading; /* bytes to leave free before the result, and after it */
    uint64_t trailer;
} rk_result_form;

struct rk_nccl_coordinator {
    rk_coordinators *set;
    rk_nccl_coordinator *next;
    uint32_t local; /* the first of its processes */
    uint32_t processes;

    rk_nccl_voter voter; /* a result waits in DONE to be taken */
    rk_vote_round round;
    bool is_running; /* the trainers have been told to run the call, and not to abort it */
    bool staging;    /* until the next epoch */
    rk_command command;
    /* By process: the session that is in the communicator, or NULL if that has ended. */
    rk_session *sessions[RK_MAX_PROCESSES];
    rk_nccl_command_state commands[RK_MAX_PROCESSES];

    rk_signature signature;
    rk_result_form form;
    rk_span result;
    rk_signature offered[RK_QUEUE_SLOTS]; /* the resident calls that the vote is for */
    rk_error failure;                     /* what this member saw of NCCL's last, if anything */
};

static inline uint32_t rk_coordinator_ranks(const rk_nccl_coordinator *coordinator) {
    return coordinator->round.voters.size * coordinator->processes;
}

/* The one among these voters for the processes from `local` on, which is made if it is new. NULL if
 * the process may have no more communicators. It is valid until the next epoch. */
rk_nccl_coordinator *rk_coordinators_find(rk_coordinators *set, uint32_t local, uint32_t processes,
                                          rk_voters voters);

/* Does what can be done without waiting, and sets *moved if that was anything. Coordinators go on
 * voting for a trainer that has died. Only while the member is RK_LIVE. */
REKNIT_MUST_USE reknit_status rk_coordinators_drive(rk_coordinators *set, bool *moved,
                                                    rk_error *error);

/* Raises every abort flag, and forgets the epoch's communicators. */
void rk_coordinators_abandon(rk_coordinators *set);

/* The session has ended. Its coordinators vote that a trainer was lost. */
void rk_coordinators_forget(rk_coordinators *set, const rk_session *session);

/* Shortens a poll's timeout to the next vote. */
int64_t rk_coordinators_timeout(const rk_coordinators *set, int64_t timeout_ms);

/* One that is busy with a call, or NULL. */
const rk_nccl_coordinator *rk_coordinators_at_work(const rk_coordinators *set);

/* Starts on the next call of its sessions, unless it is busy. */
void rk_coordinator_gather(rk_nccl_coordinator *coordinator, rk_session *const *sessions,
                           rk_result_form form);

/* The call has been completed in another way. Accepts NULL. */
void rk_coordinator_give_up(rk_nccl_coordinator *coordinator);

/* Aborts the communicator, as one of its trainers has ended. */
void rk_coordinator_lose_trainer(rk_nccl_coordinator *coordinator);

/* Once it is DONE. The span, which is empty for resident calls, is then the caller's. */
rk_span rk_coordinator_take_result(rk_nccl_coordinator *coordinator);

REKNIT_MUST_USE reknit_status rk_coordinators_refuse_partly_resident(const rk_coordinators *set,
                                                                     const rk_signature *signature,
                                                                     rk_error *error);
