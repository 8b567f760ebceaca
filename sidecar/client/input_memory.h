/* The world's memory for inputs: copies of them, and what reknit_alloc hands out. */
#pragma once

#include "client/world.h"

/* Keeps the lock throughout. NO_MEMORY leaves the world usable. */
REKNIT_MUST_USE reknit_status rk_world_take_input(reknit_world *world, uint64_t length,
                                                  rk_span *span);

/* Frees `span` once the calls now in flight, which may read it, are complete. */
void rk_world_retire_input(reknit_world *world, rk_span span);
