/* The trainer's part of the input file: copies of inputs, and the memory of reknit_alloc. */
#pragma once

#include "shm/extents.h"

typedef struct {
    rk_span span;
    reknit_ticket last_reader;
} rk_retired_span;

typedef struct {
    rk_extents extents;
    uint64_t granted; /* how much of the file the sidecar has backed */
    uint64_t asked;   /* the size in a request that it has yet to answer, or 0 */

    rk_span *allocations;
    size_t allocation_count;
    size_t allocation_capacity;

    rk_retired_span *retired; /* oldest first */
    size_t retired_count;
    size_t retired_capacity;
} rk_input_arena;

void rk_input_arena_init(rk_input_arena *arena, uint64_t file_size);
void rk_input_arena_free(rk_input_arena *arena);

/* Keeps the lock throughout. NO_MEMORY leaves the world usable. */
REKNIT_MUST_USE reknit_status rk_input_arena_take(reknit_world *world, uint64_t length,
                                                  rk_span *span);

/* Takes the answer to a request that was interrupted, so that the next request's reply is its own.
 */
REKNIT_MUST_USE reknit_status rk_input_arena_finish_growth(reknit_world *world);

/* Frees `span` once the calls now in flight, which may read it, are complete. */
void rk_input_arena_retire(reknit_world *world, rk_span span);

/* Frees what waited for the calls up to `completed`. */
void rk_input_arena_sweep(rk_input_arena *arena, reknit_ticket completed);
