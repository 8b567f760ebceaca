#pragma once

#include "protocol/recovery/view.h"
#include "telemetry/events.h"

/* Emits an event for each slot that has lost or gained a worker. `roster` is of a later epoch than
 * `before`. */
void rk_emit_slot_events(rk_events *events, const rk_view *before, const rk_roster *roster);
