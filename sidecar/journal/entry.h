/* One journalled call. Its span is the result and then a trailer, so the two travel as one:
 *
 *   | result | if HASHED: a hash of each rank's input | if PARTIAL: the contributors | */
#pragma once

#include "protocol/recovery/recovery.h"
#include "shm/queue.h"

/* These share a byte with the flags that ride in collectives. */
enum {
    /* The result's hash stands in its place. Only checkpoints use the flag that has this bit. */
    RK_ENTRY_DROPPED = RK_FLAG_IMAGE,
    RK_ENTRY_HASHED = 0x40,
    RK_ENTRY_PARTIAL = 0x80
};

typedef struct {
    rk_signature signature;
    rk_span span;
    uint8_t flags;
} rk_entry;

/* In all of these, `base` is where spans count from, and `recovery` gives the job's size. */

uint64_t rk_entry_trailer_length(uint8_t flags, const rk_recovery *recovery);
rk_span rk_entry_result(const rk_entry *entry, const rk_recovery *recovery);

/* Writes as much of the trailer as the flags call for. `hashes` go by rank. */
void rk_entry_write_trailer(const rk_entry *entry, uint8_t *base, const rk_recovery *recovery,
                            const uint64_t *hashes, const rk_slot_set *contributors);

rk_slot_set rk_entry_contributors(const rk_entry *entry, const uint8_t *base,
                                  const rk_recovery *recovery);

/* The entry must be HASHED. */
uint64_t rk_entry_input_hash(const rk_entry *entry, const uint8_t *base,
                             const rk_recovery *recovery, uint32_t rank);
