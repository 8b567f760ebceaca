#include "client/live/chunk_checksum.h"

#include "shm/checksum.h"

enum {
    LANES = 8,
    BLOCK = LANES * sizeof(uint64_t),
    AHEAD = 2048 /* the processor's own prefetching stops at the end of each page */
};

/* In lanes, which a compiler turns into vector instructions. */
__attribute__((always_inline)) static inline uint64_t sum_blocks(const uint8_t *bytes,
                                                                 size_t length) {
    uint64_t sums[LANES] = {0};
    uint64_t keys[LANES];
    for (size_t lane = 0; lane < LANES; lane++) {
        keys[lane] = (lane + 1) * RK_CHECKSUM_STEP;
    }
    for (size_t at = 0; at < length; at += BLOCK) {
        __builtin_prefetch(bytes + RK_MIN(at + AHEAD, length));
        for (size_t lane = 0; lane < LANES; lane++) {
            uint64_t word;
            memcpy(&word, bytes + at + lane * sizeof word, sizeof word);
            sums[lane] += rk_checksum_term(word, keys[lane]);
            keys[lane] += LANES * RK_CHECKSUM_STEP;
        }
    }
    uint64_t sum = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        sum += sums[lane];
    }
    return sum;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static uint64_t sum_blocks_avx2(const uint8_t *bytes,
                                                                size_t length) {
    return sum_blocks(bytes, length);
}
#endif

static uint64_t sum_blocks_fastest(const uint8_t *bytes, size_t length) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) {
        return sum_blocks_avx2(bytes, length);
    }
#endif
    return sum_blocks(bytes, length);
}

uint64_t rk_chunk_checksum(uint64_t offset, const uint8_t *bytes, size_t length) {
    size_t whole = length - length % BLOCK;
    uint64_t seed = rk_checksum_term(offset, length) + sum_blocks_fastest(bytes, whole);
    return rk_checksum_bytes(seed, bytes + whole, length - whole);
}
