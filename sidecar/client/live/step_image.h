/* The image of a trainer that waits inside a step, and has changed its regions since the boundary.
 * It holds all that a restarted rank would borrow from that trainer. Beside the regions as they are
 * now, the ON_REQUEST ones too, its index lists an rk_step_record and the previous bytes. */
#pragma once

#include "client/world.h"

enum {
    RK_STEP_RECORD_KEY = 0
};

static inline uint64_t rk_key_of_previous(uint64_t key) {
    return ~key;
}

/* Adds a call to rk_step_calls.hash. */
uint64_t rk_step_hash_call(uint64_t hash, const rk_signature *signature);

/* Adds where the step ends to the hash of its calls so far: the world's call `to` or, if that is
 * NULL, the regions with no flag. Those are loaded as saved, so the step must not change them. */
REKNIT_MUST_USE reknit_status rk_step_hash_end(reknit_world *world, const rk_destination *to,
                                               uint64_t *hash);

/* Makes live->step_index, and gives the image's size, or 0 if the step could not be repeated. */
REKNIT_MUST_USE reknit_status rk_step_image_lay_out(reknit_world *world, uint64_t *size);

/* Copies the image's bytes from `offset` on. Previous bytes that other processes keep are left
 * zero, and *holders gets a bit for each of those local ranks. With `only_previous`, so is all but
 * the previous bytes that this one keeps. */
REKNIT_MUST_USE reknit_status rk_step_image_export(reknit_world *world, uint64_t offset,
                                                   rk_span into, bool only_previous,
                                                   uint64_t *holders);
