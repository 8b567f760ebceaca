/* Runs one call with the other members, and journals it.
 *
 * A checkpoint takes three stages. A census finds who has a local part; replication sends those to
 * their holders; and a barrier closes it. A member enters the barrier only once it has all that it
 * should hold, so whoever passes knows that every replica exists. If there are no local parts, the
 * census is barrier enough. A finalize is a census. Under verify-replay, other calls begin with
 * one.
 *
 * A collective's ranks are the epoch's contributors, numbered from 0 in the order of their slots.
 */
#pragma once

#include "daemon/census.h"
#include "daemon/pool.h"
#include "daemon/transfers.h"

typedef enum {
    RK_STAGE_CENSUS,
    RK_STAGE_REPLICATION,
    RK_STAGE_LAST
} rk_call_stage;

typedef struct {
    rk_journal *journal;
    rk_mesh *mesh;
    rk_collective *collective;
    rk_kernels kernels;
    rk_transfers transfers;
    const rk_roster *roster;
    rk_plan replication;

    uint32_t slots[RK_MAX_WORKERS]; /* by rank */
    uint32_t size;

    rk_entry entry;
    rk_call_stage stage;
    rk_collective_call last; /* stage */
    rk_span pooled;
    rk_part first_part;
    /* The kernel sends from these pages, so they are not reused while a peer may yet read them. */
    struct {
        rk_span completed; /* the last result */
        rk_span abandoned;
        rk_span pooled;
    } lent;
    rk_census_answer answer;
    rk_census_result census;
} rk_live_call;

/* `roster` is kept up to date by the caller. */
void rk_live_call_init(rk_live_call *call, rk_journal *journal, rk_mesh *mesh,
                       const rk_roster *roster);

/* Call when the ledger has paused for an epoch. */
void rk_live_call_enter(rk_live_call *call);

/* `parts` has one for each process. A single process's input must stay until the call is no longer
 * in flight. `balance` is this member's messages sent, less those received. */
REKNIT_MUST_USE reknit_status rk_live_call_start(rk_live_call *call, const rk_part *parts,
                                                 uint8_t flags, rk_tally balance, rk_error *error);

/* Does what can be done without waiting, and sets *moved if that was anything. The ledger shows
 * when the call is complete, and `entry` then has its flags. After a failure, which is RESTART if a
 * rollback can help, it may only be abandoned. */
REKNIT_MUST_USE reknit_status rk_live_call_drive(rk_live_call *call, bool *moved, rk_error *error);

/* For daemon/pilot.h. A vote ORs the members' ballots, under the signature of the call that they
 * are about. The ledger knows nothing of it, and `own` must stay until `all` is counted. */
REKNIT_MUST_USE reknit_status rk_live_call_start_vote(rk_live_call *call,
                                                      const rk_signature *signature, uint8_t flags,
                                                      const void *own, size_t size,
                                                      rk_error *error);
REKNIT_MUST_USE reknit_status rk_live_call_drive_vote(rk_live_call *call, void *all, bool *counted,
                                                      bool *moved, rk_error *error);

/* Takes the span of an entry whose result has this length. */
REKNIT_MUST_USE reknit_status rk_live_call_take_entry(rk_live_call *call, uint64_t length,
                                                      rk_span *span, rk_error *error);

/* Journals the call that was just voted on, and takes that span over. */
void rk_live_call_complete_with(rk_live_call *call, rk_span *span);

/* MISMATCH, for two ranks that make the same call with different kinds of memory. */
REKNIT_MUST_USE reknit_status rk_live_call_refuse_mixed(const rk_live_call *call,
                                                        const rk_signature *signature,
                                                        uint32_t on_device, uint32_t on_host,
                                                        rk_error *error);

/* The start of the result of the call in flight, as far as it is final. */
rk_span rk_live_call_settled(const rk_live_call *call);

/* A staged checkpoint stays, for the next plan to judge. */
void rk_live_call_abandon(rk_live_call *call);

static inline bool rk_live_call_has_abandoned(const rk_live_call *call) {
    return call->lent.abandoned.length > 0 || call->lent.pooled.length > 0;
}

/* Call once no member can read what was sent so far: when a plan shows that all have paused. */
void rk_live_call_end_loans(rk_live_call *call);
