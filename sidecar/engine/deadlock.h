/* Detects a wait for a message that will never be sent, and logs one that is overdue. */
#pragma once

#include "engine/local_ranks.h"
#include "telemetry/pause_timer.h"

typedef struct {
    /* Set by the caller. */
    const rk_local_ranks *ranks;
    const rk_pause_timer *pause;
    rk_events *events;

    /* By process. */
    uint64_t logged_stall[RK_MAX_PROCESSES]; /* the id of the last fetch that was overdue */
    int64_t probed_at[RK_MAX_PROCESSES];
} rk_deadlock_detector;

/* MISMATCH, naming both ranks' calls, if a message can never be sent. Only while messages move. */
REKNIT_MUST_USE reknit_status rk_deadlock_check(rk_deadlock_detector *detector, rk_error *error);

/* Shortens a poll's timeout while a trainer waits for messages. */
int64_t rk_deadlock_timeout(const rk_local_ranks *ranks, int64_t timeout_ms);
