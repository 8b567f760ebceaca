#include "shm/extents.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

static uint64_t rounded(uint64_t length) {
    return (length + RK_SPAN_ALIGNMENT - 1) / RK_SPAN_ALIGNMENT * RK_SPAN_ALIGNMENT;
}

static void remove_at(rk_extents *extents, size_t index) {
    extents->count--;
    memmove(&extents->free[index], &extents->free[index + 1],
            (extents->count - index) * sizeof(rk_span));
}

static void insert_at(rk_extents *extents, size_t index, rk_span span) {
    extents->free = rk_grow(extents->free, &extents->capacity, extents->count + 1, sizeof span);
    memmove(&extents->free[index + 1], &extents->free[index],
            (extents->count - index) * sizeof span);
    extents->free[index] = span;
    extents->count++;
}

/* Merges the range at `index` with the next one, if they touch. */
static void merge_at(rk_extents *extents, size_t index) {
    if (index + 1 >= extents->count) {
        return;
    }
    rk_span *range = &extents->free[index];
    RK_ASSERT(range->offset + range->length <= range[1].offset);
    if (range->offset + range->length == range[1].offset) {
        range->length += range[1].length;
        remove_at(extents, index + 1);
    }
}

void rk_extents_init(rk_extents *extents, rk_span arena) {
    *extents = (rk_extents){0};
    arena.length -= arena.length % RK_SPAN_ALIGNMENT;
    insert_at(extents, 0, arena);
}

void rk_extents_free(rk_extents *extents) {
    free(extents->free);
    *extents = (rk_extents){0};
}

bool rk_extents_take(rk_extents *extents, uint64_t length, rk_span *span) {
    *span = (rk_span){0};
    for (size_t i = 0; length > 0 && i < extents->count; i++) {
        rk_span *range = &extents->free[i];
        if (range->length >= length) {
            *span = (rk_span){range->offset, length};
            range->offset += rounded(length);
            range->length -= rounded(length);
            if (range->length == 0) {
                remove_at(extents, i);
            }
            return true;
        }
    }
    return length == 0;
}

void rk_extents_give(rk_extents *extents, rk_span span) {
    if (span.length == 0) {
        return;
    }
    size_t index = 0;
    for (size_t end = extents->count; index < end;) {
        size_t middle = index + (end - index) / 2;
        if (extents->free[middle].offset < span.offset) {
            index = middle + 1;
        } else {
            end = middle;
        }
    }
    insert_at(extents, index, (rk_span){span.offset, rounded(span.length)});
    merge_at(extents, index);
    if (index > 0) {
        merge_at(extents, index - 1);
    }
}
