#pragma once

#include "base/buffer.h"

/* Appends the sidecar's metrics, from stats.h. Anybody may read them, so no label has a name or a
 * reason in it. */
void rk_metrics_describe(rk_buffer *text);
