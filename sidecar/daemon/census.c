#include "daemon/census.h"

#include <xxhash.h>

#include "base/gathered.h"

uint64_t rk_census_hash(const uint8_t *input, uint64_t length) {
    return XXH3_64bits(input, length);
}

rk_signature rk_census_signature(void) {
    return (rk_signature){
        .kind = RK_CALL_ALLGATHER, .type = REKNIT_UINT8, .count = sizeof(rk_census_answer)};
}

/* Boyer and Moore's vote, and then a count to confirm it. */
static uint64_t usual_hash(const uint64_t *hashes, const uint32_t *slots, uint32_t count) {
    uint64_t favourite = 0;
    uint32_t lead = 0;
    for (uint32_t i = 0; i < count; i++) {
        favourite = lead == 0 ? hashes[slots[i]] : favourite;
        lead = hashes[slots[i]] == favourite ? lead + 1 : lead - 1;
    }
    uint32_t votes = 0;
    for (uint32_t i = 0; i < count; i++) {
        votes += hashes[slots[i]] == favourite;
    }
    return 2 * votes > count ? favourite : hashes[slots[0]];
}

void rk_census_read(rk_census_result *census, const uint8_t *gathered, const uint32_t *slots,
                    uint32_t count) {
    census->local_owners = census->odd_ones = (rk_slot_set){0};
    for (uint32_t i = 0; i < count; i++) {
        rk_census_answer answer;
        memcpy(&answer, gathered + rk_gathered_blocks_offset(count) + i * sizeof answer,
               sizeof answer);
        census->hashes[slots[i]] = answer.hash;
        if (answer.has_local) {
            rk_slot_set_add(&census->local_owners, slots[i]);
        }
    }
    uint64_t usual = usual_hash(census->hashes, slots, count);
    for (uint32_t i = 0; i < count; i++) {
        if (census->hashes[slots[i]] != usual) {
            rk_slot_set_add(&census->odd_ones, slots[i]);
        }
    }
}
