/* Runs one of the world's calls with the other members, in the stages that
 * protocol/recovery/checkpoint_round.h gives, and journals it.
 *
 * A collective's ranks are the epoch's contributors, numbered from 0 in the order of their
 * slots. */
#pragma once

#include "protocol/recovery/checkpoint_round.h"
#include "world/local_reduce.h"
#include "world/transfers.h"

typedef struct {
    rk_journal *journal;
    rk_recovery *recovery;
    rk_mesh *mesh;
    rk_collective *collective;
    rk_kernels kernels;
    rk_transfers transfers;
    const rk_roster *roster;

    uint32_t slots[RK_MAX_WORKERS]; /* by rank */
    uint32_t size;

    rk_entry entry;
    rk_collective_call last; /* what RK_ROUND_LAST runs */
    rk_span combined;
    rk_local_input first_input;
    /* The kernel sends from these pages, so they are not reused while a peer may yet read them. */
    struct {
        rk_span completed; /* the last result */
        rk_span abandoned;
        rk_span combined;
    } pinned;
    rk_round_report report;
    rk_round round;
} rk_world_call;

/* `roster` is kept up to date by the caller. */
void rk_world_call_init(rk_world_call *call, rk_journal *journal, rk_recovery *recovery,
                        rk_mesh *mesh, const rk_roster *roster);

/* Call when the member has paused for an epoch. */
void rk_world_call_enter_epoch(rk_world_call *call);

/* `parts` has one for each process. A single process's input must stay until the call is no longer
 * in flight. `balance` is this member's messages sent, less those received. */
REKNIT_MUST_USE reknit_status rk_world_call_start(rk_world_call *call, const rk_local_input *parts,
                                                  uint8_t flags, rk_message_count balance,
                                                  rk_error *error);

/* Does what can be done without waiting, and sets *moved if that was anything. The recovery state
 * shows when the call is complete, and `entry` then has its flags. After a failure, which is
 * RESTART if a rollback can help, it may only be abandoned. */
REKNIT_MUST_USE reknit_status rk_world_call_drive(rk_world_call *call, bool *moved,
                                                  rk_error *error);

/* RK_ENTRY_PARTIAL if some slots do not contribute in this epoch, and else 0. */
uint8_t rk_world_call_partial_flag(const rk_world_call *call);

/* Journals a call that NCCL has run, and takes over its span, which has room for the trailer. */
void rk_world_call_complete_with(rk_world_call *call, rk_entry entry);

/* The start of the result of the call in flight, as far as it is final. */
rk_span rk_world_call_final_prefix(const rk_world_call *call);

/* A staged checkpoint stays, for the next plan to commit or drop. */
void rk_world_call_abandon(rk_world_call *call);

static inline bool rk_world_call_has_abandoned(const rk_world_call *call) {
    return call->pinned.abandoned.length > 0 || call->pinned.combined.length > 0;
}

/* Call once no member can read what was sent so far: when a plan shows that all have paused. */
void rk_world_call_unpin(rk_world_call *call);
