/* Times a pause of training, from its first sign until a call completes again. That includes the
 * time that replacements take to replay. */
#pragma once

#include "telemetry/events.h"

typedef struct {
    bool active;
    uint64_t epoch;
    int64_t paused_at;
    int64_t planned_at;
    int64_t synced_at;
} rk_pause_timer;

/* Does nothing if a pause is being timed already. */
void rk_pause_timer_begin(rk_pause_timer *pause);

/* Begins a pause if this member trains, unless the new epoch only prepares or ends a hand-over. */
void rk_pause_timer_enter_epoch(rk_pause_timer *pause, const rk_roster *roster, bool trains);

/* Emits ring_resumed, if a pause is being timed. */
void rk_pause_timer_end(rk_pause_timer *pause, rk_events *events, uint64_t step);
