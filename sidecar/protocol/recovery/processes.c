#include "protocol/recovery/processes.h"

#include "base/text.h"
#include "protocol/recovery/live_state.h"

void rk_processes_sum_up(rk_recovery *recovery) {
    rk_member_status *status = &recovery->status;
    status->has_trainer = true;
    status->ready = recovery->role == RK_ROLE_UNDERSTUDY;
    for (uint32_t local = 0; local < recovery->processes; local++) {
        status->has_trainer &= recovery->cursors[local].present;
        status->ready &= recovery->cursors[local].in_load;
    }
    status->has_state = rk_recovery_has_state(recovery);
}

void rk_recovery_trainer_came(rk_recovery *recovery, uint32_t local, const char *environment) {
    recovery->cursors[local].present = true;
    rk_text_copy(recovery->status.environment, sizeof recovery->status.environment, environment);
    rk_processes_sum_up(recovery);
}

void rk_recovery_trainer_left(rk_recovery *recovery, uint32_t local) {
    recovery->cursors[local] = (rk_cursor){0};
    rk_processes_sum_up(recovery);
}

static uint64_t all_of(const rk_recovery *recovery) {
    return UINT64_MAX >> (64 - recovery->processes);
}

bool rk_processes_may_run(const rk_recovery *recovery, uint64_t routed) {
    return routed == all_of(recovery);
}

reknit_status rk_processes_compare_calls(const rk_recovery *recovery,
                                         const rk_signature *const *calls, rk_error *error) {
    uint32_t first = (uint32_t)recovery->slot * recovery->processes;
    for (uint32_t local = 1; local < recovery->processes; local++) {
        RK_TRY(rk_signatures_compare(calls[0], first, calls[local], first + local,
                                     recovery->held.done, error));
    }
    return REKNIT_OK;
}

/* The call has the input of one that has died since. */
uint64_t rk_processes_waiting(const rk_recovery *recovery, uint64_t in_call, bool call_runs) {
    return call_runs ? all_of(recovery) : in_call;
}

bool rk_processes_wait_for_message(const rk_recovery *recovery) {
    for (uint32_t local = 0; local < recovery->processes; local++) {
        if (recovery->cursors[local].waits_for_message) {
            return true;
        }
    }
    return false;
}

/* Until it has loaded, a trainer may have every result still to replay. */
uint64_t rk_processes_replay_from(const rk_recovery *recovery) {
    uint64_t oldest = RK_NO_POSITION;
    for (uint32_t local = 0; local < recovery->processes; local++) {
        const rk_cursor *cursor = &recovery->cursors[local];
        oldest = RK_MIN(oldest, cursor->loaded ? cursor->position : 0);
    }
    return oldest;
}

uint32_t rk_processes_broadcast_source(uint32_t root, const rk_slot_set *contributors,
                                       uint32_t processes) {
    return rk_slot_set_has(contributors, root / processes)
               ? root
               : rk_slot_set_lowest(contributors) * processes;
}

/* The shared part is the same in all, so the others need not give it. */
rk_worker_checkpoint rk_processes_checkpoint(const rk_recovery *recovery,
                                             const uint64_t *local_lengths) {
    rk_worker_checkpoint checkpoint = {.shared_from = 0};
    for (uint32_t local = 0; local < recovery->processes; local++) {
        checkpoint.has_local |= local_lengths[local] > 0;
    }
    return checkpoint;
}

bool rk_processes_find_at_boundary(const rk_recovery *recovery, uint32_t *local) {
    for (*local = 0; *local < recovery->processes; ++*local) {
        if (recovery->cursors[*local].waited_at + 1 == recovery->held.checkpoint) {
            return true;
        }
    }
    return false;
}
