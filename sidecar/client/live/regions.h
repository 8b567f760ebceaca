/* A table of the regions that a trainer lends, and their layout as one image:
 *
 *   | the number of regions | an rk_image_entry for each | those that change | frozen ones | */
#pragma once

#include "shm/live_state.h"

enum {
    RK_MAX_REGIONS = 1 << 20
};

typedef struct {
    uint64_t key; /* a hash of its name */
    uint8_t *address;
    uint64_t size;
    unsigned flags;
    void *stream;
    uint32_t *lenders; /* the other ranks that have it; NULL if all do */
    uint32_t lender_count;
    uint64_t image_offset;    /* UINT64_MAX if it has lenders, or is lent only on request */
    uint64_t previous_offset; /* the bytes of the PREVIOUS regions before it that all ranks have */
    uint64_t
        replaced; /* in a step that was repeated: the digest of what catching up replaced, or 0 */
} rk_region;

/* Checkpoint directories hold these, in the byte order of the trainers. */
typedef struct {
    uint64_t key;
    uint64_t size;
    uint64_t offset;
} rk_image_entry;

/* {0} is an empty one. */
typedef struct {
    rk_region *items; /* by key, so that all ranks have them in one order */
    size_t count;
    rk_buffer index; /* the image's start */
    rk_lent_sizes sizes;
    uint64_t common_previous; /* the bytes of the PREVIOUS regions that all ranks have */
    uint64_t previous_hash;   /* of the keys and sizes of the PREVIOUS regions */
} rk_regions;

/* Whose table it is. */
typedef struct {
    int rank;
    int size;
    int processes;
} rk_regions_owner;

/* It leaves out the ranks. */
REKNIT_MUST_USE reknit_status rk_region_read(const reknit_region *given, rk_region *region,
                                             rk_error *error);

/* Free it even if this fails. */
REKNIT_MUST_USE reknit_status rk_regions_read(const reknit_region *given, size_t count,
                                              rk_regions_owner owner, rk_regions *regions,
                                              rk_error *error);
void rk_regions_free(rk_regions *regions);

/* NULL if there is none. */
const rk_region *rk_regions_find(const rk_regions *regions, uint64_t key);

static inline bool rk_ranges_overlap(const void *a, size_t a_length, const void *b,
                                     size_t b_length) {
    return (uintptr_t)a < (uintptr_t)b + b_length && (uintptr_t)b < (uintptr_t)a + a_length;
}

bool rk_regions_overlap(const rk_regions *regions, const void *bytes, size_t length);

static inline uint32_t rk_region_chunk_length(const rk_region *region, uint64_t offset) {
    return (uint32_t)RK_MIN(region->size - offset, RK_STATE_CHUNK_BYTES);
}
