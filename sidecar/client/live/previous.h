/* Keeps the PREVIOUS regions as they were at the boundary, in memory that counts against the
 * sidecar's setting. A worker's processes divide the chunks among them. */
#pragma once

#include "client/world.h"

bool rk_previous_fits(const reknit_world *world);

/* The local rank that keeps the chunk at this offset, or RK_ANY_HOLDER if all do. */
uint16_t rk_previous_holder(const reknit_world *world, const rk_region *region, uint64_t offset);

/* Copies this process's chunks, if they fit. After INTERRUPTED, call it again. */
REKNIT_MUST_USE reknit_status rk_previous_take(reknit_world *world);

/* They were copied, and were the boundary's then. */
bool rk_previous_is_whole(const rk_live *live);

/* The worker's processes' differences add up to 0 if the first one's regions still equal the
 * chunks that all of them keep. */
REKNIT_MUST_USE reknit_status rk_previous_difference(reknit_world *world, uint64_t *difference);

/* NULL if this process does not have it. */
const rk_previous_chunk *rk_previous_find(const rk_previous *previous, const rk_state_range *range);
