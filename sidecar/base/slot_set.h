/* A set of slots. A slot is a worker's place in the job, which outlives any one pod. {0} is the
 * empty set. */
#pragma once

#include <endian.h>
#include <string.h>

#include "base/signature.h"

typedef struct {
    uint8_t bits[RK_MAX_WORKERS / 8];
} rk_slot_set;

_Static_assert(RK_MAX_WORKERS % 64 == 0, "a set is read in whole words");

static inline bool rk_slot_set_has(const rk_slot_set *set, uint32_t slot) {
    return (set->bits[slot / 8] >> (slot % 8)) & 1;
}

static inline void rk_slot_set_add(rk_slot_set *set, uint32_t slot) {
    set->bits[slot / 8] |= (uint8_t)(1U << (slot % 8));
}

static inline void rk_slot_set_unite(rk_slot_set *set, const rk_slot_set *more) {
    for (size_t i = 0; i < sizeof set->bits; i++) {
        set->bits[i] |= more->bits[i];
    }
}

static inline uint32_t rk_slot_set_count(const rk_slot_set *set) {
    uint32_t count = 0;
    for (size_t i = 0; i < sizeof set->bits; i++) {
        count += (uint32_t)__builtin_popcount(set->bits[i]);
    }
    return count;
}

static inline bool rk_slot_set_equal(const rk_slot_set *a, const rk_slot_set *b) {
    return memcmp(a->bits, b->bits, sizeof a->bits) == 0;
}

static inline void rk_slot_set_add_range(rk_slot_set *set, uint32_t first, uint32_t end) {
    for (; first < end && first % 8 != 0; first++) {
        rk_slot_set_add(set, first);
    }
    memset(set->bits + first / 8, 0xff, (end - first) / 8);
    for (first += (end - first) / 8 * 8; first < end; first++) {
        rk_slot_set_add(set, first);
    }
}

/* The slots below `count`. */
static inline rk_slot_set rk_slot_set_first(uint32_t count) {
    rk_slot_set set = {0};
    rk_slot_set_add_range(&set, 0, count);
    return set;
}

/* The first slot from `slot` on that is in the set, or else that is not; or RK_MAX_WORKERS. */
static inline uint32_t rk_slot_set_next(const rk_slot_set *set, uint32_t slot, bool in_set) {
    for (; slot < RK_MAX_WORKERS; slot = slot / 64 * 64 + 64) {
        uint64_t word;
        memcpy(&word, set->bits + slot / 64 * sizeof word, sizeof word);
        word = le64toh(in_set ? word : ~word) >> slot % 64;
        if (word != 0) {
            return slot + (uint32_t)__builtin_ctzll(word);
        }
    }
    return RK_MAX_WORKERS;
}

/* RK_MAX_WORKERS if it is empty. */
static inline uint32_t rk_slot_set_lowest(const rk_slot_set *set) {
    return rk_slot_set_next(set, 0, true);
}

typedef struct {
    char text[128];
} rk_slot_set_text;

/* The ranks of slots that have `processes` each, such as "0,2,5-9". It ends in "..." if it does not
 * fit. */
rk_slot_set_text rk_slot_set_describe(const rk_slot_set *set, uint32_t processes);

/* The same for only some of each slot's ranks: `locals` has a bit for each local rank. */
rk_slot_set_text rk_slot_set_describe_ranks(const rk_slot_set *set, uint32_t processes,
                                            uint64_t locals);
