/* When a member's own clock makes a checkpoint due. The caller tells the time. */
#pragma once

#include "protocol/recovery/recovery.h"

typedef struct {
    int64_t due_at;
    bool was_due; /* set by the caller: a result since the last checkpoint has said so */
} rk_checkpoint_timer;

/* A trainer has loaded. */
void rk_checkpoint_timer_start(rk_checkpoint_timer *timer, const rk_recovery *recovery,
                               int64_t now);

/* A trainer has passed a full checkpoint that took this long, or a boundary with an image of this
 * size. */
void rk_checkpoint_timer_pass(rk_checkpoint_timer *timer, int64_t cost_ms, int64_t now);
void rk_checkpoint_timer_pass_boundary(rk_checkpoint_timer *timer, uint64_t image_bytes,
                                       int64_t now);

static inline bool rk_checkpoint_timer_is_due(const rk_checkpoint_timer *timer, int64_t now) {
    return now >= timer->due_at;
}
