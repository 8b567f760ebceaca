/* What live state adds to the course of a call. */
#pragma once

#include "client/world.h"

/* Before the call is published. A trainer that has come to the call in which the others wait takes
 * what it still lacks. INTERRUPTED, like a wait, has done nothing that may not be repeated. */
REKNIT_MUST_USE reknit_status rk_live_before_call(reknit_world *world, const rk_destination *to);

/* As it is published. It adds the regions' digests to the first boundary, the last, one that is
 * due, and finalize. After a last boundary, a script may itself leave the ranks unequal. At
 * finalize a rollback is worth its cost only if a recovery may have caused the difference. */
REKNIT_MUST_USE reknit_status rk_live_compare(reknit_world *world, rk_request *request);

/* After it has been. */
void rk_live_count_call(rk_live *live, const rk_request *request);

/* The trainer has seen this call complete. After a boundary, it copies the previous bytes. */
REKNIT_MUST_USE reknit_status rk_live_after_call(reknit_world *world, reknit_ticket ticket);

/* Without the lock. */
void rk_live_close(reknit_world *world);
