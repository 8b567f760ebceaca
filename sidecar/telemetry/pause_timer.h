/* Times a pause, from its first sign until a call completes again, which takes the newcomers'
 * replay too. */
#pragma once

#include "telemetry/events.h"

typedef struct {
    bool active;
    uint64_t epoch;
    int64_t paused_at;
    int64_t planned_at;
    int64_t synced_at;
} rk_pause_timer;

/* Unless one is under way. */
void rk_pause_timer_begin(rk_pause_timer *pause);

/* Begins one if more than the wings have changed, and this member trains. */
void rk_pause_timer_enter_epoch(rk_pause_timer *pause, const rk_roster *roster, bool trains);

/* Announces the end of the one under way, if any. */
void rk_pause_timer_end(rk_pause_timer *pause, rk_events *events, uint64_t step);
