#include "journal/letters.h"

#include <criterion/criterion.h>

static rk_arena arena;
static rk_letters letters;

static void set_up(void) {
    rk_error error;
    cr_assert_eq(rk_arena_open(&arena, 16 << 20, &error), REKNIT_OK, "%s", error.text);
}

static void clean_up(void) {
    rk_letters_clear(&letters, &arena);
    cr_expect_eq(rk_arena_used(&arena), 0);
    rk_arena_close(&arena);
}

TestSuite(letters, .init = set_up, .fini = clean_up, .timeout = 60);

static rk_line *line_to(uint64_t channel, uint32_t to) {
    return rk_letters_line(&letters, (rk_line_id){channel, 0, to});
}

static rk_span add(rk_line *line, uint64_t length) {
    rk_letter letter = {.cost = length};
    cr_assert(rk_arena_take(&arena, length, &letter.span));
    rk_letters_add(&letters, line, letter);
    return letter.span;
}

static uint64_t offset_at(const rk_line *line, uint64_t number) {
    const rk_letter *letter = rk_line_find(line, number);
    return letter ? letter->span.offset : UINT64_MAX;
}

Test(letters, lines_stay_where_they_are_as_the_table_grows) {
    rk_line *lines[500];
    for (uint32_t to = 0; to < RK_COUNT(lines); to++) {
        lines[to] = line_to(7, to);
    }
    for (uint32_t to = 0; to < RK_COUNT(lines); to++) {
        cr_assert_eq(line_to(7, to), lines[to]);
        cr_assert_neq(line_to(9, to), lines[to]);
    }
}

Test(letters, a_stream_is_numbered_by_the_byte) {
    rk_line *stream = line_to(RK_STREAM_CHANNEL, 1);
    rk_span first = add(stream, 10);
    rk_span second = add(stream, 5);
    cr_expect_eq(offset_at(stream, 9), first.offset);
    cr_expect_eq(offset_at(stream, 10), second.offset);
    cr_expect_eq(offset_at(stream, 14), second.offset);
    cr_expect_null(rk_line_find(stream, 15));
    cr_expect_null(rk_letters_find_unfetched(&letters));
}

Test(letters, only_what_was_fetched_is_evicted) {
    rk_line *line = line_to(7, 1);
    add(line, 100);
    rk_span second = add(line, 200);
    cr_assert_not(rk_letters_evict(&letters, &arena));
    rk_letters_mark_fetched(&letters, line, 0);
    cr_expect_eq(letters.unfetched_bytes, 200);
    cr_assert(rk_letters_evict(&letters, &arena));
    cr_assert_not(rk_letters_evict(&letters, &arena));
    cr_expect_null(rk_line_find(line, 0));
    cr_expect_eq(offset_at(line, 1), second.offset);
    cr_expect_eq(rk_letters_find_unfetched(&letters), line);
    cr_expect_eq(rk_arena_used(&arena), 200);
}

Test(letters, a_line_that_is_always_evicted_stays_small) {
    rk_line *line = line_to(7, 1);
    for (uint64_t number = 0; number < 10000; number++) {
        rk_span span = add(line, 64);
        cr_assert_eq(offset_at(line, number), span.offset);
        rk_letters_mark_fetched(&letters, line, number);
        cr_assert(number < 3 || rk_letters_evict(&letters, &arena));
    }
    cr_expect_leq(line->capacity, 16);
}

Test(letters, an_evicted_letter_lasts_for_another_holder) {
    rk_line *line = line_to(7, 1);
    rk_span on_its_way = add(line, 100);
    rk_arena_share(&arena, on_its_way);
    rk_letters_mark_fetched(&letters, line, 0);
    cr_assert(rk_letters_evict(&letters, &arena));
    cr_expect_eq(rk_arena_used(&arena), 100);
    rk_arena_give(&arena, &on_its_way);
    cr_expect_eq(rk_arena_used(&arena), 0);
}

Test(letters, a_successor_begins_a_line_at_its_start) {
    rk_bookmark bookmark = {0};
    *rk_bookmark_of(&bookmark, 1) += 5;
    cr_expect_eq(*rk_bookmark_of(&bookmark, 1), 5);
    cr_expect_eq(*rk_bookmark_of(&bookmark, 2), 0);
}
