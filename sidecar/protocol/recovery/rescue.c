/* A member's side of membership/notices.c. */
#include "protocol/recovery/recovery.h"

/* On disk, set-up comes before the checkpoint. */
uint64_t rk_recovery_savable(const rk_recovery *recovery) {
    const rk_journal_state *held = &recovery->held;
    bool whole = held->has_history && held->setup_ended && !held->boundary;
    return whole && held->setup_count < held->checkpoint ? held->checkpoint : 0;
}

bool rk_recovery_take_rescue(rk_recovery *recovery) {
    uint64_t wanted = recovery->hints.rescue.checkpoint;
    rk_saved_id *done = &recovery->rescued;
    if (wanted == 0 || wanted != rk_recovery_savable(recovery) ||
        (done->position == wanted && done->epoch == recovery->status.epoch)) {
        return false;
    }
    *done = (rk_saved_id){.position = wanted, .epoch = recovery->status.epoch};
    return true;
}

/* One with a trainer leaves at a checkpoint. One without would never reach that. */
bool rk_recovery_may_leave(const rk_recovery *recovery) {
    if (recovery->role != RK_ROLE_ACTIVE) {
        return recovery->role != RK_ROLE_RETIRING;
    }
    return !recovery->status.has_trainer &&
           (recovery->held.done == 0 || recovery->hints.rescue.may_leave);
}
