/* Runs a call of the world's by NCCL if its input is on the device, and puts the result in the
 * result log, as world/ does for one over TCP. */
#pragma once

#include "nccl/coordinator.h"
#include "world/world_call.h"

/* The caller sets the first two fields. */
typedef struct {
    rk_coordinators *coordinators;
    rk_world_call *call;
    rk_nccl_coordinator *coordinator; /* from the epoch's first call on the device */
} rk_nccl_world_call;

/* For when every process has come to the journal's end. Sets *ordinary if the call is to go over
 * TCP, and else starts on it. */
REKNIT_MUST_USE reknit_status rk_nccl_world_call_offer(rk_nccl_world_call *world,
                                                       rk_session *const *sessions, uint8_t flags,
                                                       bool *ordinary, rk_error *error);

static inline bool rk_nccl_world_call_is_open(const rk_nccl_world_call *world) {
    return world->coordinator && world->coordinator->voter.phase != RK_NCCL_IDLE;
}

/* While it is open. Journals the calls that a vote has completed, if there are any. */
REKNIT_MUST_USE reknit_status rk_nccl_world_call_journal(rk_nccl_world_call *world, bool *moved,
                                                         rk_error *error);

/* MISMATCH if the fetch asks for a vote on the call that this member runs over TCP. */
REKNIT_MUST_USE reknit_status rk_nccl_world_call_check_fetch(const rk_nccl_world_call *world,
                                                             const rk_pending_fetch *pending,
                                                             rk_error *error);

/* Aborts the communicator if a trainer of this member's has been asked to lend. */
void rk_nccl_world_call_make_way_for_lending(const rk_nccl_world_call *world);

/* For a new epoch, which ends the groups' coordinators too. */
static inline void rk_nccl_world_call_abandon(rk_nccl_world_call *world) {
    rk_coordinators_abandon(world->coordinators);
    world->coordinator = NULL;
}
