/* Where the sidecar's threads post what the metrics and the status page show. Posting never waits
 * for a client: the lock is only ever held to make a copy. */
#pragma once

#include "http/prometheus.h"
#include "telemetry/timeline.h"

typedef enum {
    RK_RECOVERY_TRAINER_RESTART,
    RK_RECOVERY_REPLACEMENT,
    RK_RECOVERY_HAND_OVER,
    RK_RECOVERY_SHRINK,
    RK_RECOVERY_GROWTH,
    RK_RECOVERY_ROLLBACK_MEMORY,
    RK_RECOVERY_ROLLBACK_DISK,
    RK_RECOVERY_KINDS
} rk_recovery_kind;

typedef enum {
    RK_PAUSE_WAIT,
    RK_PAUSE_TRANSFER,
    RK_PAUSE_REPLAY,
    RK_PAUSE_PHASES
} rk_pause_phase;

typedef struct {
    rk_figure calls;
    rk_figure step;
    rk_figure journal_bytes;
    rk_figure journal_limit_bytes;
    rk_figure recoveries[RK_RECOVERY_KINDS];
    rk_figure pauses;
    rk_figure pause_ms[RK_PAUSE_PHASES];
    rk_figure last_pause_ms[RK_PAUSE_PHASES];
    rk_histogram latency[RK_CALL_KINDS];
} rk_counters;

/* The state that changes seldom, and so is copied under a lock. */
typedef struct {
    uint64_t version; /* counts changes */
    rk_view view;
    rk_own_state own;
    rk_timeline timeline;
} rk_stats_snapshot;

/* There is one set for the whole process. */
rk_counters *rk_stats_counters(void);

void rk_stats_count(rk_recovery_kind kind);
void rk_stats_add_pause(int64_t wait_ms, int64_t transfer_ms, int64_t replay_ms);

/* From one thread, as often as it likes: if nothing has changed, this only compares. */
void rk_stats_post(const rk_view *view, const rk_own_state *own);

/* For one other thread. The copy is good until the next call. */
const rk_stats_snapshot *rk_stats_take_snapshot(void);

const char *rk_pause_phase_name(rk_pause_phase phase);
const char *rk_role_name(rk_role role);
