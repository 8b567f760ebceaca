/* Results that stay on the device until the next boundary, in place of the journal. */
#pragma once

#include "client/world.h"

/* Whether a call made now may leave its result there. Every rank, and a replay, gets one answer. */
bool rk_resident_results_allow(const reknit_world *world, const void *recv, size_t size);

/* After any call has been published. */
void rk_resident_results_note(rk_resident_results *results, const rk_destination *to);

void rk_resident_results_free(rk_resident_results *results);
