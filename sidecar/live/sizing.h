/* What of live state fits in the memory setting. Previous bytes come first, and then an image. */
#pragma once

#include "live/context.h"
#include "telemetry/events.h"

/* What previous bytes, an image and rk_working_memory may take together. */
uint64_t rk_sizing_spare(const rk_live_context *context);

bool rk_sizing_fits_images(const rk_live_context *context, const rk_lent_sizes *sizes,
                           uint32_t images);

/* Logs `state_kept` if the sizes have changed much since *logged, which it then sets. */
void rk_sizing_log(const rk_live_context *context, const rk_lent_sizes *sizes,
                   rk_lent_sizes *logged, rk_events *events);
