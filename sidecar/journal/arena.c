#include "journal/arena.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memory.h"
#include "shm/file.h"
#include "shm/mapping.h"

#define GRANULE ((uint64_t)256 * 1024)
#define SMALL_JOURNAL (4 * RK_HUGE_PAGE)

enum {
    ROOM_FOR_GAPS = 4,
    FIRST_TABLE_SIZE = 64
};

reknit_status rk_arena_open(rk_arena *arena, uint64_t budget, rk_error *error) {
    *arena = (rk_arena){.budget = budget, .size = (budget / GRANULE + 1) * GRANULE * ROOM_FOR_GAPS};
    RK_TRY(rk_shared_file_create("reknit-journal", arena->size, &arena->fd, &arena->base, error));
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", arena->fd);
    arena->read_only_fd = open(path, O_RDONLY | O_CLOEXEC);
    if (arena->read_only_fd < 0 || fchmod(arena->fd, 0400) != 0) {
        reknit_status status = RK_FAIL_ERRNO(error, "cannot make the journal read-only");
        rk_arena_close(arena);
        return status;
    }
    rk_extents_init(&arena->extents, (rk_span){0, arena->size});
    arena->backed = rk_allocate(arena->size / GRANULE, sizeof(bool));
    return REKNIT_OK;
}

void rk_arena_close(rk_arena *arena) {
    munmap(arena->base, arena->size);
    close(arena->fd);
    if (arena->read_only_fd >= 0) {
        close(arena->read_only_fd);
    }
    rk_extents_free(&arena->extents);
    free(arena->backed);
    free(arena->refcounts);
}

static bool fits(const rk_arena *arena, uint64_t bytes) {
    return bytes <= arena->budget - arena->backed_bytes - arena->charged_bytes;
}

/* Returns unused pages to the kernel, highest first, until `bytes` more would fit. */
static bool make_fit(rk_arena *arena, uint64_t bytes) {
    for (size_t i = arena->extents.count; i > 0 && !fits(arena, bytes); i--) {
        rk_span range = arena->extents.free[i - 1];
        size_t first = (range.offset + GRANULE - 1) / GRANULE;
        size_t end = RK_MIN((range.offset + range.length) / GRANULE, arena->granule_reach);
        for (; end > first && !fits(arena, bytes); end--) {
            if (arena->backed[end - 1] &&
                fallocate(arena->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                          (off_t)((end - 1) * GRANULE), GRANULE) == 0) {
                arena->backed[end - 1] = false;
                arena->backed_bytes -= GRANULE;
            }
        }
    }
    return fits(arena, bytes);
}

static uint64_t unbacked_bytes(const rk_arena *arena, size_t first, size_t end) {
    uint64_t missing = 0;
    for (size_t i = first; i < end; i++) {
        missing += arena->backed[i] ? 0 : GRANULE;
    }
    return missing;
}

/* A journal that has grown this far, and has room, grows in whole huge pages. */
static size_t generous_end(const rk_arena *arena, size_t first, size_t end) {
    size_t step = RK_HUGE_PAGE / GRANULE;
    size_t further = RK_MIN((end + step - 1) / step * step, arena->size / GRANULE);
    bool worth_it = end * GRANULE > SMALL_JOURNAL && fits(arena, (further - first) * GRANULE);
    return worth_it ? further : end;
}

/* Growth that completes a huge page must name all of it, or its pages stay small. */
static size_t generous_start(const rk_arena *arena, size_t first) {
    size_t start = first;
    while (first >= arena->granule_reach && start % (RK_HUGE_PAGE / GRANULE) > 0 &&
           arena->backed[start - 1]) {
        start--;
    }
    return start;
}

static bool back(rk_arena *arena, rk_span span) {
    size_t first = span.offset / GRANULE;
    size_t end = (span.offset + span.length + GRANULE - 1) / GRANULE;
    while (first < end && arena->backed[first]) {
        first++;
    }
    if (first == end) {
        return true;
    }
    end = generous_end(arena, first, end);
    uint64_t missing = unbacked_bytes(arena, first, end);
    if (!make_fit(arena, missing)) {
        return false;
    }
    size_t start = generous_start(arena, first);
    rk_span pages = {start * GRANULE, (end - start) * GRANULE};
    if (!rk_shared_file_back(arena->fd, arena->base, pages)) {
        return false;
    }
    for (size_t i = first; i < end; i++) {
        arena->backed[i] = true;
    }
    arena->backed_bytes += missing;
    arena->granule_reach = RK_MAX(arena->granule_reach, end);
    return true;
}

bool rk_arena_alloc(rk_arena *arena, uint64_t length, rk_span *span) {
    *span = (rk_span){0};
    if (length > arena->budget - rk_arena_used(arena) ||
        !rk_extents_take(&arena->extents, length, span)) {
        return false;
    }
    arena->taken_bytes += length;
    if (!back(arena, *span)) {
        rk_arena_unref(arena, span);
        return false;
    }
    return true;
}

static size_t home_of(const rk_arena *arena, uint64_t offset) {
    return XXH3_64bits(&offset, sizeof offset) & (arena->table_size - 1);
}

/* Where the count for this offset is, or would go. */
static rk_arena_refcount *place_of(const rk_arena *arena, uint64_t offset) {
    size_t place = home_of(arena, offset);
    while (arena->refcounts[place].extra_refs > 0 && arena->refcounts[place].offset != offset) {
        place = (place + 1) & (arena->table_size - 1);
    }
    return &arena->refcounts[place];
}

static void grow_table(rk_arena *arena) {
    rk_arena_refcount *old = arena->refcounts;
    size_t count = arena->table_size;
    arena->table_size = RK_MAX(FIRST_TABLE_SIZE, 2 * count);
    arena->refcounts = rk_allocate(arena->table_size, sizeof *old);
    for (size_t i = 0; i < count; i++) {
        if (old[i].extra_refs > 0) {
            *place_of(arena, old[i].offset) = old[i];
        }
    }
    free(old);
}

/* A search stops at an empty entry, so the entries that follow a new gap are inserted again. */
static void close_gap(rk_arena *arena, const rk_arena_refcount *gap) {
    for (size_t place = (size_t)(gap - arena->refcounts);;) {
        place = (place + 1) & (arena->table_size - 1);
        rk_arena_refcount refcount = arena->refcounts[place];
        if (refcount.extra_refs == 0) {
            return;
        }
        arena->refcounts[place].extra_refs = 0;
        *place_of(arena, refcount.offset) = refcount;
    }
}

void rk_arena_ref(rk_arena *arena, rk_span span) {
    if (span.length == 0) {
        return;
    }
    if (2 * arena->refcount_count >= arena->table_size) {
        grow_table(arena);
    }
    rk_arena_refcount *refcount = place_of(arena, span.offset);
    refcount->offset = span.offset;
    arena->refcount_count += refcount->extra_refs++ == 0;
}

void rk_arena_unref(rk_arena *arena, rk_span *span) {
    rk_arena_refcount *refcount =
        span->length > 0 && arena->refcount_count > 0 ? place_of(arena, span->offset) : NULL;
    if (!refcount || refcount->extra_refs == 0) {
        rk_extents_give(&arena->extents, *span);
        arena->taken_bytes -= span->length;
    } else if (--refcount->extra_refs == 0) {
        arena->refcount_count--;
        close_gap(arena, refcount);
    }
    *span = (rk_span){0};
}

static int highest_first(const void *a, const void *b) {
    const rk_span *one = a;
    const rk_span *other = b;
    return (one->offset < other->offset) - (one->offset > other->offset);
}

void rk_arena_unref_all(rk_arena *arena, rk_span *spans, size_t count) {
    /* In this order, only the end of the list of free ranges ever moves. */
    qsort(spans, count, sizeof *spans, highest_first);
    for (size_t i = 0; i < count; i++) {
        rk_arena_unref(arena, &spans[i]);
    }
}

bool rk_arena_charge(rk_arena *arena, uint64_t bytes) {
    if (bytes > arena->budget - rk_arena_used(arena) || !make_fit(arena, bytes)) {
        return false;
    }
    arena->charged_bytes += bytes;
    return true;
}

void rk_arena_refund(rk_arena *arena, uint64_t bytes) {
    RK_ASSERT(bytes <= arena->charged_bytes);
    arena->charged_bytes -= bytes;
}
