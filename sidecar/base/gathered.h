/* The layout of an allgather's result: each slot's length in bytes as a uint64_t, padding, and then
 * the slots' blocks in order, with no gaps.
 *
 * A slot with several processes puts theirs in its block, in order. If their lengths may differ, as
 * in an ALLGATHERV, its block begins with a uint64_t for each: its length in bytes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

static inline size_t rk_gathered_blocks_offset(uint32_t slots) {
    return (slots * sizeof(uint64_t) + 63) / 64 * 64;
}
