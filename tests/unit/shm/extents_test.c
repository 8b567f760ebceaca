#include "shm/extents.h"

#include <criterion/criterion.h>
#include <string.h>

#define UNIT ((uint64_t)RK_SPAN_ALIGNMENT)
#define BASE (16 * UNIT)

enum {
    UNITS = 64
};

static rk_extents extents;

static void set_up(void) {
    rk_extents_init(&extents, (rk_span){BASE, UNITS * UNIT + 1});
}

static void tear_down(void) {
    rk_extents_free(&extents);
}

TestSuite(extents, .init = set_up, .fini = tear_down);

static rk_span take(uint64_t length) {
    rk_span span;
    cr_assert(rk_extents_take(&extents, length, &span));
    cr_assert_eq(span.length, length);
    return span;
}

Test(extents, spans_are_aligned_and_the_lowest_is_used_again) {
    rk_span first = take(1);
    cr_assert_eq(first.offset, BASE);
    cr_assert_eq(take(UNIT + 1).offset, BASE + UNIT);
    rk_extents_give(&extents, first);
    cr_assert_eq(take(2 * UNIT).offset, BASE + 3 * UNIT);
    cr_assert_eq(take(UNIT).offset, BASE);
}

Test(extents, refuses_what_does_not_fit_but_never_an_empty_span) {
    rk_span span;
    cr_assert_not(rk_extents_take(&extents, UINT64_MAX, &span));
    cr_assert_not(rk_extents_take(&extents, UNITS * UNIT + 1, &span));
    take(UNITS * UNIT);
    rk_extents_give(&extents, take(0));
    cr_assert_not(rk_extents_take(&extents, 1, &span));
}

Test(extents, agrees_with_a_map_of_every_unit) {
    char used[UNITS + 1] = {0};
    rk_span held[16] = {0};
    uint32_t random = 1;
    for (int turn = 0; turn < 2000; turn++) {
        random = random * 1664525 + 1013904223;
        rk_span *span = &held[random >> 28];
        size_t units = span->length ? span->length / UNIT : (random >> 16) % 12 + 1;
        if (span->length) {
            memset(used + (span->offset - BASE) / UNIT, 0, units);
            rk_extents_give(&extents, *span);
            *span = (rk_span){0};
            continue;
        }
        char *gap = memmem(used, UNITS, (char[UNITS]){0}, units);
        cr_assert_eq(rk_extents_take(&extents, units * UNIT, span), gap != NULL);
        if (gap) {
            cr_assert_eq(span->offset, BASE + (uint64_t)(gap - used) * UNIT);
            memset(gap, 1, units);
        }
    }
    for (size_t i = 0; i < RK_COUNT(held); i++) {
        rk_extents_give(&extents, held[i]);
    }
    cr_assert_eq(take(UNITS * UNIT).offset, BASE);
}
