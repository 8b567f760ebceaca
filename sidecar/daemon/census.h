/* What the members tell each other before a checkpoint, and under verify-replay before any call. */
#pragma once

#include "base/slot_set.h"

typedef struct {
    uint64_t hash; /* of the input, which for a checkpoint is the shared part */
    uint64_t has_local;
} rk_census_answer;

typedef struct {
    uint64_t hashes[RK_MAX_WORKERS]; /* by slot */
    rk_slot_set local_owners;
    rk_slot_set odd_ones; /* whose hash is not the majority's or, with no majority, the first's */
} rk_census_result;

uint64_t rk_census_hash(const uint8_t *input, uint64_t length);

/* The allgather that collects the answers. */
rk_signature rk_census_signature(void);

/* `gathered` is its result, from the `count` members of `slots`. */
void rk_census_read(rk_census_result *census, const uint8_t *gathered, const uint32_t *slots,
                    uint32_t count);
