/* What a signature says about each rank's input, and where the inputs go in the result. */
#pragma once

#include "collectives/algorithm.h"

/* The longest block that a dissemination carries in this call. */
size_t rk_blocks_small_limit(const rk_collective_call *call);

/* The length of `rank`'s input. Not for an ALLGATHERV. */
size_t rk_blocks_implied_length(const rk_collective_call *call, uint32_t rank);

/* INVALID unless `rank` can have an input of this length. */
REKNIT_MUST_USE reknit_status rk_blocks_check_length(const rk_collective_call *call, uint32_t rank,
                                                     uint64_t length, rk_error *error);

/* Once every block has its length: allocates the result, and gives each block its offset. */
REKNIT_MUST_USE reknit_status rk_blocks_lay_out(rk_collective *collective, rk_error *error);

/* Copies the blocks that have arrived into the result, or reduces them there in rank order. */
void rk_blocks_deliver(rk_collective *collective);

/* For a ring's `place`, where the awaited piece is known to be this range of the result. */
REKNIT_MUST_USE reknit_status rk_blocks_place(rk_collective *collective, rk_range awaited,
                                              size_t length, uint8_t **place, rk_error *error);
