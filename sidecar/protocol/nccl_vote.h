/* The rules by which the members of a communicator agree on a call that their trainers run by NCCL.
 * They are the same for the world and for a group. The caller carries the votes, in rounds that
 * give every member the OR of all, and carries out what the count decides.
 *
 *   GATHERING --> (MAKING_ID) --> RUNNING --> DONE
 *       |             +--------------+------> a trainer died, or NCCL failed: abort, and start over
 *       +--> some member has no NCCL: the call is staged
 *
 * A rank whose peer has aborted may report success and hold rubbish, so no result counts until all
 * have reported success in one round. A member whose trainers are still at work votes "not yet" now
 * and then, which is how it learns of a death elsewhere while they hang.
 *
 * A resident call, whose result stays on the device, begins in RUNNING if there is a communicator.
 * The trainers also launch the resident calls that follow it, and one round, held when they wait,
 * completes them all. */
#pragma once

#include "base/slot_set.h"

enum {
    RK_VOTE_ID_SIZE = 128,
    RK_NCCL_MOST_FAILURES = 5 /* in a row, with every trainer alive */
};

typedef enum {
    RK_NCCL_IDLE,
    RK_NCCL_GATHERING,
    RK_NCCL_MAKING_ID, /* the first rank makes a communicator's id */
    RK_NCCL_RUNNING,
    RK_NCCL_DONE
} rk_nccl_phase;

typedef struct {
    uint8_t needs_communicator;
    uint8_t not_yet;
    uint8_t trainer_lost;
    uint8_t nccl_failed;
    uint8_t resident;
    uint8_t journalled;
    uint8_t flags; /* that ride in the call; the caller adds them */
    uint8_t unused;
    /* A hash of the calls that are offered, and its complement. The two have no bit in common only
     * if all members offer the same. */
    uint64_t offer;
    uint64_t offer_inverted;
    /* The caller adds these two. */
    uint8_t id[RK_VOTE_ID_SIZE];
    rk_slot_set without_nccl;
} rk_nccl_vote;

/* Where one of the member's processes stands with its last command. */
typedef struct {
    bool lost;
    bool failed;
    /* These count calls from the one that is voted on. Only resident ones make either exceed 1. */
    uint32_t finished;
    uint32_t awaited;
} rk_nccl_report;

/* {0}, with the first two fields set. */
typedef struct {
    int64_t patience_ms; /* for a command, once all members have made the call */
    int64_t quiet_ms;    /* between votes on resident calls that are still at work */

    rk_nccl_phase phase;
    bool resident;
    bool has_communicator;
    bool communicator_is_new; /* no call has completed on it */
    bool all_came;
    uint32_t failures;
    int64_t began_at;
    int64_t vote_at;
    rk_nccl_vote vote;
    uint32_t offered; /* the calls that the vote is for */
} rk_nccl_voter;

typedef enum {
    RK_VERDICT_NONE,
    RK_VERDICT_MAKE_ID,    /* abort the communicator, and have the first rank make an id */
    RK_VERDICT_RUN_ANEW,   /* on a new communicator, made from the votes' id */
    RK_VERDICT_RUN,        /* on the one that there is */
    RK_VERDICT_COMPLETE,   /* the first `offered` calls */
    RK_VERDICT_START_OVER, /* abort the communicator, and begin again when the trainers are there */
    RK_VERDICT_STAGE,
    RK_VERDICT_MISMATCH, /* the call is resident on some ranks only */
} rk_nccl_verdict;

/* All of the member's processes have made the call. Gives NONE or RUN. */
rk_nccl_verdict rk_nccl_vote_begin(rk_nccl_voter *voter, bool resident, int64_t now);

/* A process that has not finished by now counts as failed. */
bool rk_nccl_vote_is_overdue(const rk_nccl_voter *voter, int64_t now);

/* Fills the vote, from a report of each process. True if it is time to cast it. */
bool rk_nccl_vote_fill(rk_nccl_voter *voter, const rk_nccl_report *reports, uint32_t processes,
                       int64_t now);

/* Then once for each process, with a hash of the signatures of its first `offered` calls. */
void rk_nccl_vote_sign(rk_nccl_voter *voter, uint64_t hash);

rk_nccl_verdict rk_nccl_vote_count(rk_nccl_voter *voter, const rk_nccl_vote *all, int64_t now);
