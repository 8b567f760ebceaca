/* Small pieces of the regions, and the trainer's copy of each (reknit_add_samples). They are
 * compared only when a notice has the regions saved. */
#pragma once

#include "client/world.h"

REKNIT_MUST_USE reknit_status rk_samples_add(reknit_world *world, const reknit_region *pieces,
                                             size_t count, const reknit_region *copy);

REKNIT_MUST_USE reknit_status rk_samples_are_current(reknit_world *world, bool *equal);
