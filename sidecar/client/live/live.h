/* What live state adds to the course of a call. */
#pragma once

#include "client/world.h"

/* Before the call is published. A trainer that has come to the call in which the others wait takes
 * what it still lacks. INTERRUPTED, like a wait, has done nothing that may not be repeated. */
REKNIT_MUST_USE reknit_status rk_live_before_call(reknit_world *world, const rk_destination *to);

/* After it has been. */
void rk_live_count_call(rk_live *live, const rk_request *request);

/* After a wait: copies the previous bytes if a boundary has completed. */
REKNIT_MUST_USE reknit_status rk_live_after_wait(reknit_world *world);

/* Without the lock. */
void rk_live_close(reknit_world *world);
