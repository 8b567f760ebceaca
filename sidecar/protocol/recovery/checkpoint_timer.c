#include "protocol/recovery/checkpoint_timer.h"

/* A checkpoint is due once a replay would take this long, or, where checkpoints are slow, once the
 * last one has paid for itself this many times over. */
enum {
    LONGEST_REPLAY_MS = 5000,
    CHECKPOINT_COST_RATIO = 20,
    /* With live state, the ranks compare it when a checkpoint is due. At this pace, hashing takes
     * about a hundredth of the time. */
    COMPARED_BYTES_PER_MS = 40 << 10,
};

void rk_checkpoint_timer_start(rk_checkpoint_timer *timer, const rk_recovery *recovery,
                               int64_t now) {
    timer->due_at = now + (recovery->held.boundary ? 0 : LONGEST_REPLAY_MS);
}

void rk_checkpoint_timer_pass(rk_checkpoint_timer *timer, int64_t cost_ms, int64_t now) {
    timer->due_at = now + RK_MAX(LONGEST_REPLAY_MS, CHECKPOINT_COST_RATIO * cost_ms);
    timer->was_due = false;
}

/* A boundary comes at every step, so only the one that was due sets the timer. */
void rk_checkpoint_timer_pass_boundary(rk_checkpoint_timer *timer, uint64_t image_bytes,
                                       int64_t now) {
    if (timer->was_due) {
        int64_t pace = (int64_t)(image_bytes / COMPARED_BYTES_PER_MS);
        timer->due_at = now + RK_MAX(LONGEST_REPLAY_MS, pace);
    }
    timer->was_due = false;
}
