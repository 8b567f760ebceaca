/* The journal's memory: one file that the trainer maps too, and the budget for all that the
 * sidecar holds. Freed pages are kept for reuse, as fresh ones are several times slower, and go
 * back to the kernel only when the budget is needed elsewhere. */
#pragma once

#include "shm/extents.h"

typedef struct {
    uint64_t offset;
    uint32_t extra_refs; /* 0 for an empty entry */
} rk_arena_refcount;

typedef struct {
    int fd;
    int read_only_fd; /* for the trainer */
    uint8_t *base;
    uint64_t size; /* of the file: more than the budget, so that gaps in it cost nothing */
    rk_extents extents;
    bool *backed;         /* by granule */
    size_t granule_reach; /* none from here on has ever been backed */
    uint64_t budget;
    uint64_t backed_bytes;
    uint64_t taken_bytes;
    uint64_t charged_bytes;       /* held outside the file */
    rk_arena_refcount *refcounts; /* open addressing */
    size_t refcount_count;
    size_t table_size; /* a power of two */
} rk_arena;

REKNIT_MUST_USE reknit_status rk_arena_open(rk_arena *arena, uint64_t budget, rk_error *error);
void rk_arena_close(rk_arena *arena);

/* False if it does not fit. The span's pages are backed, so touching them cannot fail. */
REKNIT_MUST_USE bool rk_arena_alloc(rk_arena *arena, uint64_t length, rk_span *span);

/* Adds a reference. The span's memory is free once the last has been dropped. */
void rk_arena_ref(rk_arena *arena, rk_span span);

/* Drops a reference, and leaves *span empty. */
void rk_arena_unref(rk_arena *arena, rk_span *span);

/* For many at once, which in another order could take quadratic time. */
void rk_arena_unref_all(rk_arena *arena, rk_span *spans, size_t count);

/* Counts memory that lies elsewhere against the budget. False if it does not fit. */
REKNIT_MUST_USE bool rk_arena_charge(rk_arena *arena, uint64_t bytes);
void rk_arena_refund(rk_arena *arena, uint64_t bytes);

static inline uint64_t rk_arena_used(const rk_arena *arena) {
    return arena->taken_bytes + arena->charged_bytes;
}
