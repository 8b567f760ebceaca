/* The layout of an allgather's result: each rank's length in bytes as a uint64_t, padding, and then
 * the ranks' blocks in order, with no gaps. */
#pragma once

#include <stddef.h>
#include <stdint.h>

static inline size_t rk_gathered_blocks_offset(uint32_t ranks) {
    return (ranks * sizeof(uint64_t) + 63) / 64 * 64;
}
