/* What the data thread shows to `reknit status`, the metrics and the leader. It changes nothing. */
#pragma once

#include "engine/local_ranks.h"
#include "telemetry/pause_timer.h"

typedef struct {
    const rk_local_ranks *ranks;
    const rk_world_call *call;
    const rk_pause_timer *pause;
} rk_status_sources;

/* How far this worker has come, for the leader. */
rk_progress rk_status_progress(const rk_status_sources *sources);

/* Brings the metrics up to date. */
void rk_status_post(const rk_status_sources *sources);

/* The world's call that began at that time has completed. */
void rk_status_time_call(const rk_status_sources *sources, int64_t began_us);

/* Appends JSON. */
void rk_status_describe(const rk_status_sources *sources, rk_buffer *text);
