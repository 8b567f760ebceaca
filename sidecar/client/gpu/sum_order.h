/* Tests a new communicator by adding up a fixed pattern of floats.
 *
 * NCCL does not promise that a new communicator adds in the order of the last, though on like nodes
 * it does. The rounding of the pattern's sums shows the order. */
#pragma once

#include "client/gpu/state.h"

/* Sets *order to a hash of the sums, which is never 0. UNAVAILABLE if a sum is wrong. It overwrites
 * the scratch buffer. */
REKNIT_MUST_USE reknit_status rk_sum_order_measure(rk_gpu *gpu, rk_communicator *communicator,
                                                   uint32_t size, uint32_t rank, uint64_t *order,
                                                   rk_error *error);
