/* A worker with several trainer processes. The other members know it only as a whole.
 *
 * A call runs once every process has made it, and counts as the worker's from then on. A process
 * that dies restarts alone, and replays from the journal while its neighbours wait. Sets of
 * processes have a bit for each local rank. */
#pragma once

#include "protocol/recovery/recovery.h"

/* A trainer has called init, or has ended. */
void rk_recovery_trainer_came(rk_recovery *recovery, uint32_t local, const char *environment);
void rk_recovery_trainer_left(rk_recovery *recovery, uint32_t local);

/* Brings the member's status up to date with its cursors. */
void rk_processes_sum_up(rk_recovery *recovery);

/* `routed` are those that have just been given RK_ROUTE_RUN. */
bool rk_processes_may_run(const rk_recovery *recovery, uint64_t routed);

/* MISMATCH unless each process's call, by local rank, is the same. */
REKNIT_MUST_USE reknit_status rk_processes_compare_calls(const rk_recovery *recovery,
                                                         const rk_signature *const *calls,
                                                         rk_error *error);

/* Those that keep nobody waiting. `in_call` are in init or in a call of their own, and `call_runs`
 * says that the worker has given its input to one of the world's. */
uint64_t rk_processes_waiting(const rk_recovery *recovery, uint64_t in_call, bool call_runs);

bool rk_processes_wait_for_message(const rk_recovery *recovery); /* any of them */

/* The oldest position that some process may yet replay. */
uint64_t rk_processes_replay_from(const rk_recovery *recovery);

/* The rank whose input a broadcast takes: its root or, if that is absent, the lowest that is not.
 */
uint32_t rk_processes_broadcast_source(uint32_t root, const rk_slot_set *contributors,
                                       uint32_t processes);

/* What of the processes' state makes the worker's checkpoint. */
typedef struct {
    uint32_t shared_from; /* the local rank whose shared part is kept */
    bool has_local;       /* their local parts, which are then kept together as the slot's one */
} rk_worker_checkpoint;

rk_worker_checkpoint rk_processes_checkpoint(const rk_recovery *recovery,
                                             const uint64_t *local_lengths);

/* A process that is still in the call of the newest boundary, and so can give an image of it. */
bool rk_processes_find_at_boundary(const rk_recovery *recovery, uint32_t *local);
