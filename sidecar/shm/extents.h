/* Hands out ranges of an arena, lowest first, so that the same pages are used again. Its free list
 * lies outside the arena. Lengths are rounded up to RK_SPAN_ALIGNMENT; an empty span is free. */
#pragma once

#include "shm/queue.h"

typedef struct {
    rk_span *free; /* sorted, and never adjacent */
    size_t count;
    size_t capacity;
} rk_extents;

void rk_extents_init(rk_extents *extents, rk_span arena);
void rk_extents_free(rk_extents *extents);

/* False if no free range is long enough. */
REKNIT_MUST_USE bool rk_extents_take(rk_extents *extents, uint64_t length, rk_span *span);
void rk_extents_give(rk_extents *extents, rk_span span);
