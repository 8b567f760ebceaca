/* The thread that copies lent state into shared memory when the sidecar asks for it. It runs none
 * of the user's code, so it serves while the trainer's own threads wait. */
#pragma once

#include "client/world.h"

/* Does nothing if it has started. The trainer must have finished borrowing. */
REKNIT_MUST_USE reknit_status rk_lender_start(reknit_world *world);

/* Without the lock. */
void rk_lender_stop(reknit_world *world);
