/* Times a pause, from its first sign until a call completes again, which takes the newcomers'
 * replay too. */
#pragma once

#include "daemon/herald.h"

typedef struct {
    bool active;
    uint64_t epoch;
    int64_t paused_at;
    int64_t planned_at;
    int64_t synced_at;
} rk_pause;

/* Unless one is under way. */
void rk_pause_begin(rk_pause *pause);

/* Begins one if more than the wings have changed, and this member trains. */
void rk_pause_enter_epoch(rk_pause *pause, const rk_roster *roster, bool trains);

/* Announces the end of the one under way, if any. */
void rk_pause_end(rk_pause *pause, rk_herald *herald, uint64_t step);
