#include "journal/arena.h"

#include <criterion/criterion.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"

#define MIB ((uint64_t)1 << 20)
#define BUDGET (8 * MIB)

static rk_arena arena;

static void set_up(void) {
    rk_error error;
    cr_assert_eq(rk_arena_open(&arena, BUDGET, &error), REKNIT_OK, "%s", error.text);
}

static void clean_up(void) {
    rk_arena_close(&arena);
}

TestSuite(arena, .init = set_up, .fini = clean_up, .timeout = 60);

/* What the kernel says that the file holds, whatever the arena's books say. */
static uint64_t resident(void) {
    struct stat found;
    cr_assert_eq(fstat(arena.fd, &found), 0);
    return (uint64_t)found.st_blocks * 512;
}

static rk_span take_filled(uint64_t length, uint8_t byte) {
    rk_span span;
    cr_assert(rk_arena_alloc(&arena, length, &span));
    cr_assert_eq(span.length, length);
    memset(arena.base + span.offset, byte, length);
    return span;
}

static bool holds(rk_span span, uint8_t byte) {
    const uint8_t *bytes = arena.base + span.offset;
    return span.length == 0 || (bytes[0] == byte && memcmp(bytes, bytes + 1, span.length - 1) == 0);
}

Test(arena, pages_are_backed_when_taken_and_not_before) {
    rk_span span;
    cr_assert(rk_arena_alloc(&arena, 0, &span));
    cr_assert_eq(resident(), 0);
    cr_assert(rk_arena_alloc(&arena, 2 * MIB, &span));
    cr_assert_eq(resident(), 2 * MIB);
}

Test(arena, the_budget_holds_to_the_byte) {
    rk_span span = {1, 1};
    cr_assert_not(rk_arena_alloc(&arena, BUDGET + 1, &span));
    cr_assert_eq(span.length, 0);
    cr_assert_not(rk_arena_alloc(&arena, UINT64_MAX, &span));
    cr_assert_not(rk_arena_charge(&arena, UINT64_MAX));
    rk_span all = take_filled(BUDGET, 1);
    cr_assert_not(rk_arena_alloc(&arena, 1, &span));
    cr_assert_not(rk_arena_charge(&arena, 1));
    cr_assert_eq(rk_arena_used(&arena), BUDGET);
    rk_arena_unref(&arena, &all);
    cr_assert_eq(all.length, 0);
    cr_assert_eq(rk_arena_used(&arena), 0);
}

Test(arena, freed_pages_are_used_again) {
    rk_span span = take_filled(3 * MIB, 7);
    rk_arena_unref(&arena, &span);
    cr_assert_eq(resident(), 3 * MIB);
    cr_assert(rk_arena_alloc(&arena, 3 * MIB, &span));
    cr_assert(holds(span, 7), "the pages are fresh ones");
    cr_assert_eq(resident(), 3 * MIB);
}

Test(arena, a_charge_counts_until_it_is_refunded) {
    cr_assert(rk_arena_charge(&arena, 6 * MIB));
    cr_assert_eq(rk_arena_used(&arena), 6 * MIB);
    rk_span span;
    cr_assert_not(rk_arena_alloc(&arena, 3 * MIB, &span));
    rk_arena_refund(&arena, MIB);
    cr_assert(rk_arena_alloc(&arena, 3 * MIB, &span));
}

Test(arena, a_charge_sends_back_as_many_free_pages_as_it_needs) {
    rk_span kept = take_filled(MIB + 100, 1);
    rk_span freed = take_filled(6 * MIB, 2);
    rk_arena_unref(&arena, &freed);
    cr_assert(rk_arena_charge(&arena, 4 * MIB));
    cr_assert_eq(resident(), 4 * MIB);
    cr_assert(rk_arena_charge(&arena, 2 * MIB + MIB / 2));
    cr_assert_eq(resident(), MIB + MIB / 2);
    cr_assert(holds(kept, 1));
}

Test(arena, gaps_cost_nothing) {
    rk_span spans[8];
    for (size_t i = 0; i < RK_COUNT(spans); i++) {
        spans[i] = take_filled(MIB, (uint8_t)(i + 1));
    }
    for (size_t i = 0; i < RK_COUNT(spans); i += 2) {
        rk_arena_unref(&arena, &spans[i]);
    }
    take_filled(4 * MIB, 99);
    cr_assert_eq(resident(), BUDGET);
    for (size_t i = 1; i < RK_COUNT(spans); i += 2) {
        cr_assert(holds(spans[i], (uint8_t)(i + 1)));
    }
}

Test(arena, a_shared_span_is_free_once_each_holder_has_given_it) {
    rk_span spans[] = {take_filled(1000, 1), take_filled(200, 2), take_filled(30, 3)};
    const size_t refcounts[] = {2, 0, 2};
    for (size_t i = 0; i < RK_COUNT(refcounts); i++) {
        rk_arena_ref(&arena, spans[refcounts[i]]);
    }
    rk_arena_ref(&arena, (rk_span){0});
    rk_arena_unref(&arena, &(rk_span){0});
    const struct {
        size_t span;
        uint64_t left;
    } gifts[] = {{0, 1230}, {2, 1230}, {1, 1030}, {2, 1030}, {0, 30}, {2, 0}};
    for (size_t i = 0; i < RK_COUNT(gifts); i++) {
        rk_span held = spans[gifts[i].span];
        rk_arena_unref(&arena, &held);
        cr_assert_eq(rk_arena_used(&arena), gifts[i].left, "after gift %zu", i);
    }
}

Test(arena, many_shares_are_kept_apart) {
    static rk_span spans[5000];
    for (size_t i = 0; i < RK_COUNT(spans); i++) {
        cr_assert(rk_arena_alloc(&arena, 1, &spans[i]));
        rk_arena_ref(&arena, spans[i]);
    }
    for (size_t i = 0; i < RK_COUNT(spans); i++) {
        rk_span held = spans[i * 7 % RK_COUNT(spans)];
        rk_arena_unref(&arena, &held);
    }
    cr_assert_eq(rk_arena_used(&arena), RK_COUNT(spans));
    rk_arena_unref_all(&arena, spans, RK_COUNT(spans));
    cr_assert_eq(rk_arena_used(&arena), 0);
    cr_assert_eq(arena.extents.count, 1);
}

Test(arena, the_trainer_sees_the_bytes_and_cannot_change_them) {
    rk_span span = take_filled(100, 5);
    uint8_t byte = 0;
    cr_assert_eq(pread(arena.read_only_fd, &byte, 1, (off_t)span.offset), 1);
    cr_assert_eq(byte, 5);
    cr_assert_eq(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, arena.read_only_fd, 0), MAP_FAILED);
}

Test(arena, random_use_keeps_the_bytes_and_the_budget) {
    rk_span spans[16] = {0};
    uint64_t charged = 0;
    uint64_t random = 1;
    unsigned refusals = 0;
    for (int round = 0; round < 1000; round++) {
        random = random * 6364136223846793005U + 1442695040888963407U;
        size_t i = random >> 60;
        uint64_t length = (random >> 20) % (i % 2 ? 3 * MIB : 5000);
        cr_assert(holds(spans[i], (uint8_t)(i + 1)));
        rk_arena_unref(&arena, &spans[i]);
        if (i == 1) {
            rk_arena_refund(&arena, charged);
            charged = rk_arena_charge(&arena, length) ? length : 0;
        } else if (rk_arena_alloc(&arena, length, &spans[i])) {
            memset(arena.base + spans[i].offset, (int)i + 1, length);
        } else {
            refusals++;
        }
        uint64_t used = charged;
        for (size_t j = 0; j < RK_COUNT(spans); j++) {
            used += spans[j].length;
        }
        cr_assert_eq(rk_arena_used(&arena), used);
        cr_assert_leq(resident() + charged, BUDGET);
    }
    cr_assert(refusals > 0 && refusals < 500, "%u refusals", refusals);
}
