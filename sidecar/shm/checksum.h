/* Checksums that tell a request or a reply from damage that looks like one, and from what an
 * earlier call left in its slot. They also compare lent tensors. They find accidents, not forgery.
 */
#pragma once

#include <stddef.h>
#include <string.h>

#include "shm/queue.h"

#define RK_CHECKSUM_STEP UINT64_C(0x9e3779b97f4a7c15) /* from one word's key to the next */

/* No two words give the same term, and the terms are independent, so they are made in parallel. */
static inline uint64_t rk_checksum_term(uint64_t word, uint64_t key) {
    uint64_t mixed = word ^ key;
    mixed = (mixed ^ mixed >> 33) * UINT64_C(0xff51afd7ed558ccd);
    mixed = (mixed ^ mixed >> 33) * UINT64_C(0xc4ceb9fe1a85ec53);
    return mixed ^ mixed >> 33;
}

static inline uint64_t rk_checksum_bytes(uint64_t seed, const void *bytes, size_t length) {
    const uint64_t step = RK_CHECKSUM_STEP;
    uint64_t key = rk_checksum_term(seed, step);
    uint64_t checksum = key;
    uint64_t word = 0;
    for (size_t at = 0; at + sizeof word <= length; at += sizeof word) {
        memcpy(&word, (const uint8_t *)bytes + at, sizeof word);
        checksum += rk_checksum_term(word, key += step);
    }
    size_t rest = length % sizeof word;
    if (rest > 0) {
        memcpy(&word, (const uint8_t *)bytes + length - rest, rest);
        checksum += rk_checksum_term(word, key + step);
    }
    return checksum;
}

static inline uint64_t rk_checksum_table(uint64_t checksum, const rk_queue *queue, rk_span table) {
    size_t length = RK_MIN(table.length, RK_MAX_RANKS * sizeof(uint64_t));
    return length ? rk_checksum_bytes(checksum, (const uint8_t *)queue + table.offset, length)
                  : checksum;
}

/* Covers all that says what the call is: not its site, nor its input. Its tables must be mapped. */
static inline uint64_t rk_checksum_request(const rk_queue *queue, uint64_t call,
                                           const rk_request *request) {
    uint64_t checksum = rk_checksum_bytes(call, request, offsetof(rk_request, site));
    return rk_checksum_table(rk_checksum_table(checksum, queue, request->members), queue,
                             request->lengths);
}

static inline uint64_t rk_checksum_reply(uint64_t call, const rk_reply *reply) {
    return rk_checksum_bytes(call, reply, offsetof(rk_reply, checksum));
}
