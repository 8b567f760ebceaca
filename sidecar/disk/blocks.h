/* A payload is stored in blocks, each followed by its checksum. So it can be written in one pass,
 * and read and checked from anywhere. */
#pragma once

#include <stdint.h>
#include <xxhash.h>

enum {
    RK_DISK_BLOCK = 1 << 20
};

/* What `length` bytes take in a file. */
static inline uint64_t rk_disk_blocks_size(uint64_t length) {
    return length + (length / RK_DISK_BLOCK + (length % RK_DISK_BLOCK != 0)) * sizeof(uint64_t);
}

/* `seed` is the checksum of the file's header, so a block fits no other file or place. */
static inline uint64_t rk_disk_block_checksum(const uint8_t *bytes, size_t length, uint64_t seed,
                                              uint64_t number) {
    return XXH3_64bits_withSeed(bytes, length, seed + number);
}
