/* Sums that the trainer has taken of its regions (reknit_add_sum). They are checked only when a
 * notice has the regions saved. */
#pragma once

#include "client/world.h"

REKNIT_MUST_USE reknit_status rk_sums_add(reknit_world *world, const reknit_region *regions,
                                          size_t count, const reknit_region *sum);

REKNIT_MUST_USE reknit_status rk_sums_are_current(reknit_world *world, bool *equal);
