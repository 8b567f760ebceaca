/* A set of slots. {0} is the empty one. */
#pragma once

#include <string.h>

#include "base/signature.h"

typedef struct {
    uint8_t bits[RK_MAX_WORKERS / 8];
} rk_slot_set;

static inline bool rk_slot_set_has(const rk_slot_set *set, uint32_t slot) {
    return (set->bits[slot / 8] >> (slot % 8)) & 1;
}

static inline void rk_slot_set_add(rk_slot_set *set, uint32_t slot) {
    set->bits[slot / 8] |= (uint8_t)(1U << (slot % 8));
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
