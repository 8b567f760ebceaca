#include "telemetry/pause_timer.h"

#include <inttypes.h>

#include "base/clock.h"
#include "telemetry/stats.h"

void rk_pause_timer_begin(rk_pause_timer *pause) {
    if (!pause->active) {
        pause->active = true;
        pause->paused_at = rk_now_ms();
    }
}

void rk_pause_timer_enter_epoch(rk_pause_timer *pause, const rk_roster *roster, bool trains) {
    if (!trains) {
        pause->active = false;
    } else if (roster->disturbed_epoch > RK_MAX(pause->epoch, 1)) {
        rk_pause_timer_begin(pause);
    }
    pause->epoch = roster->epoch;
}

void rk_pause_timer_end(rk_pause_timer *pause, rk_events *events, uint64_t step) {
    if (!pause->active) {
        return;
    }
    pause->active = false;
    int64_t now = rk_now_ms();
    int64_t wait_ms = pause->planned_at - pause->paused_at;
    int64_t transfer_ms = pause->synced_at - pause->planned_at;
    int64_t replay_ms = now - pause->synced_at;
    rk_stats_add_pause(wait_ms, transfer_ms, replay_ms);
    rk_emit(events, RK_INFO, "ring_resumed",
            RK_FIELDS(RK_NUMBER("pause_ms", now - pause->paused_at), RK_NUMBER("wait_ms", wait_ms),
                      RK_NUMBER("transfer_ms", transfer_ms), RK_NUMBER("replay_ms", replay_ms),
                      RK_NUMBER("step", step), RK_NUMBER("epoch", pause->epoch)),
            "Training goes on after a pause of %" PRId64 " ms.", now - pause->paused_at);
}
