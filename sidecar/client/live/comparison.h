/* Hashes the lent regions, for the sidecars to compare, and to see whether a borrower was misled.
 */
#pragma once

#include "client/world.h"

/* The sidecars compare these digests of the whole table. */
REKNIT_MUST_USE reknit_status rk_comparison_digests(reknit_world *world, rk_lent_digests *digests);

/* Borrows whatever differs, at the call that the others wait in, and notes what that replaces. */
REKNIT_MUST_USE reknit_status rk_comparison_catch_up(reknit_world *world);

/* At the step's end: whether the trainer has since put back what that replaced. It had then
 * exchanged a region's contents, as for an average, and the borrower has used the wrong ones. */
REKNIT_MUST_USE reknit_status rk_comparison_find_exchange(reknit_world *world, bool *found);
