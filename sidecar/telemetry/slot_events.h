#pragma once

#include "protocol/recovery/view.h"
#include "telemetry/events.h"

/* Announces who has come and gone by this roster, of a later epoch than the view's. */
void rk_emit_slot_events(rk_events *events, const rk_view *before, const rk_roster *roster);
