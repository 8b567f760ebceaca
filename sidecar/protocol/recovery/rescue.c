/* A member's side of membership/notices.c. */
#include "protocol/recovery/processes.h"

/* A trainer's regions can be read only while it waits in a call. Each process checks its share of
 * them, so all must. The call may be the next boundary, which has no part of a lost rank. */
static bool trainers_can_be_read(const rk_recovery *recovery) {
    for (uint32_t local = 0; local < recovery->processes; local++) {
        const rk_cursor *cursor = &recovery->cursors[local];
        bool waits = cursor->waits_for_message
                         ? cursor->waited_at != 0 && !recovery->cannot_save_at_message
                         : cursor->position == cursor->waited_at;
        if (!waits || cursor->position + 1 < recovery->held.checkpoint) {
            return false;
        }
    }
    return !recovery->cannot_save_boundary;
}

static bool has_begun(const rk_recovery *recovery, uint64_t checkpoint) {
    const rk_rescued *done = &recovery->rescued;
    return done->checkpoint == checkpoint && done->epoch == recovery->status.epoch;
}

/* On disk, set-up comes before the checkpoint. */
static uint64_t if_after_setup(const rk_journal_state *held, uint64_t checkpoint) {
    return held->has_history && held->setup_ended && held->setup_count < checkpoint ? checkpoint
                                                                                    : 0;
}

uint64_t rk_recovery_newest(const rk_recovery *recovery) {
    return if_after_setup(&recovery->held, recovery->held.checkpoint);
}

uint64_t rk_recovery_savable(const rk_recovery *recovery) {
    const rk_journal_state *held = &recovery->held;
    bool written = has_begun(recovery, held->checkpoint) && recovery->rescued.common;
    bool whole = !held->boundary || written || trainers_can_be_read(recovery);
    return if_after_setup(held, whole ? held->checkpoint : held->image);
}

bool rk_recovery_rescue_is_due(const rk_recovery *recovery) {
    const rk_rescue *files = &recovery->hints.rescue;
    return files->checkpoint != 0 && !(has_begun(recovery, files->checkpoint) &&
                                       (!files->common || recovery->rescued.common));
}

bool rk_recovery_take_rescue(rk_recovery *recovery, rk_rescue *files) {
    *files = recovery->hints.rescue;
    bool savable = files->checkpoint == rk_recovery_savable(recovery);
    if (!rk_recovery_rescue_is_due(recovery) ||
        !(savable || (!files->common && files->checkpoint == rk_recovery_newest(recovery)))) {
        return false;
    }
    if (has_begun(recovery, files->checkpoint)) {
        files->parts = (rk_slot_set){0};
    }
    recovery->rescued = (rk_rescued){files->checkpoint, recovery->status.epoch, files->common};
    return true;
}

void rk_recovery_cannot_save_boundary(rk_recovery *recovery, uint64_t checkpoint) {
    if (checkpoint != 0 && checkpoint == recovery->held.checkpoint) {
        /* The message may yet come, and the trainer go on to one of the world's calls. */
        bool at_message = rk_processes_wait_for_message(recovery);
        recovery->cannot_save_at_message |= at_message;
        recovery->cannot_save_boundary |= !at_message;
        recovery->rescued = (rk_rescued){0};
    }
}

/* One with a trainer leaves at a checkpoint. One without would never reach that. */
bool rk_recovery_may_leave(const rk_recovery *recovery) {
    if (recovery->role != RK_ROLE_ACTIVE) {
        return recovery->role != RK_ROLE_RETIRING;
    }
    return !recovery->status.has_trainer &&
           (recovery->held.done == 0 || recovery->hints.rescue.may_leave);
}
