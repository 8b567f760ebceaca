#pragma once

#include "protocol/recovery/view.h"
#include "telemetry/events.h"

/* Emits an event for each way in which a view of the job differs from the one before it. */
void rk_emit_roster_events(rk_events *events, const rk_view *before, const rk_view *after,
                           uint32_t processes);
