/* Fills regions, chunk by chunk, from other trainers or from an image. These keep the lock. After
 * INTERRUPTED, the same call goes on where it was. Any other failure ends the world. */
#pragma once

#include "client/world.h"

/* The whole table, as it was at the boundary as far as that is known. */
REKNIT_MUST_USE reknit_status rk_borrow_at_boundary(reknit_world *world);

/* These regions as the lenders have them now, but only the chunks that differ; or as the image has
 * them. It first waits for all calls, whose results may go into the regions. */
REKNIT_MUST_USE reknit_status rk_borrow_current(reknit_world *world, const rk_regions *regions,
                                                bool on_request_too);

/* Tells the sidecar that this trainer needs no more. */
void rk_borrow_end(reknit_world *world);

/* The resident result of the call that is about to be replayed. */
REKNIT_MUST_USE reknit_status rk_borrow_result(reknit_world *world, const rk_destination *to);
