/* The trainer's part of the input file: copies of inputs, and the memory of reknit_alloc. */
#pragma once

#include "client/queue/connection.h"
#include "shm/extents.h"

typedef struct {
    rk_span span;
    reknit_ticket last_reader;
} rk_retired_span;

typedef struct {
    rk_connection *connection; /* on which it asks the sidecar for more */
    bool interruptible;
    uint64_t file_size;
    rk_extents extents;
    uint64_t granted; /* how much of the file the sidecar has backed */
    uint64_t peak;    /* the highest end of a span, since rk_input_arena_take_peak */
    uint64_t asked;   /* the size in a request that it has yet to answer, or 0 */

    rk_span *allocations;
    size_t allocation_count;
    size_t allocation_capacity;

    rk_retired_span *retired; /* oldest first */
    size_t retired_count;
    size_t retired_capacity;
} rk_input_arena;

void rk_input_arena_init(rk_input_arena *arena, uint64_t file_size, rk_connection *connection,
                         bool interruptible);
void rk_input_arena_free(rk_input_arena *arena);

/* UNAVAILABLE if the sidecar has gone. With calls `in_flight`, NO_MEMORY may end when they do. */
REKNIT_MUST_USE reknit_status rk_input_arena_take(rk_input_arena *arena, uint64_t length,
                                                  uint32_t in_flight, rk_span *span,
                                                  rk_error *error);

/* Takes the answer to a request that was interrupted, so that the next request's reply is its own.
 */
REKNIT_MUST_USE reknit_status rk_input_arena_finish_growth(rk_input_arena *arena, rk_error *error);

/* An offset in the file, as the sidecar grants it. */
uint64_t rk_input_arena_round_up(const rk_input_arena *arena, uint64_t end);

/* How much of the file has been needed since the last call. */
uint64_t rk_input_arena_take_peak(rk_input_arena *arena);

/* Has a sweep free `span` once the call `last_reader` is complete. */
void rk_input_arena_retire(rk_input_arena *arena, rk_span span, reknit_ticket last_reader);

/* Frees what waited for the calls up to `completed`. */
void rk_input_arena_sweep(rk_input_arena *arena, reknit_ticket completed);
