#include "journal/message_log.h"

#include <criterion/criterion.h>

static rk_arena arena;
static rk_message_log message_log;

static void set_up(void) {
    rk_error error;
    cr_assert_eq(rk_arena_open(&arena, 16 << 20, &error), REKNIT_OK, "%s", error.text);
}

static void clean_up(void) {
    rk_message_log_clear(&message_log, &arena);
    cr_expect_eq(rk_arena_used(&arena), 0);
    rk_arena_close(&arena);
}

TestSuite(message_log, .init = set_up, .fini = clean_up, .timeout = 60);

static rk_message_stream *line_to(uint64_t channel, uint32_t to) {
    return rk_message_log_stream(&message_log, (rk_stream_id){channel, 0, to});
}

static rk_span add(rk_message_stream *stream, uint64_t length) {
    rk_message message = {.cost = length};
    cr_assert(rk_arena_alloc(&arena, length, &message.span));
    rk_message_log_add(&message_log, stream, message);
    return message.span;
}

static uint64_t offset_at(const rk_message_stream *stream, uint64_t number) {
    const rk_message *message = rk_message_stream_find(stream, number);
    return message ? message->span.offset : UINT64_MAX;
}

Test(message_log, lines_stay_where_they_are_as_the_table_grows) {
    rk_message_stream *streams[500];
    for (uint32_t to = 0; to < RK_COUNT(streams); to++) {
        streams[to] = line_to(7, to);
    }
    for (uint32_t to = 0; to < RK_COUNT(streams); to++) {
        cr_assert_eq(line_to(7, to), streams[to]);
        cr_assert_neq(line_to(9, to), streams[to]);
    }
}

Test(message_log, a_stream_is_numbered_by_the_byte) {
    rk_message_stream *stream = line_to(RK_RELAY_CHANNEL, 1);
    rk_span first = add(stream, 10);
    rk_span second = add(stream, 5);
    cr_expect_eq(offset_at(stream, 9), first.offset);
    cr_expect_eq(offset_at(stream, 10), second.offset);
    cr_expect_eq(offset_at(stream, 14), second.offset);
    cr_expect_null(rk_message_stream_find(stream, 15));
    cr_expect_null(rk_message_log_find_unfetched(&message_log));
}

Test(message_log, only_what_was_fetched_is_evicted) {
    rk_message_stream *stream = line_to(7, 1);
    add(stream, 100);
    rk_span second = add(stream, 200);
    cr_assert_not(rk_message_log_evict(&message_log, &arena));
    rk_message_log_mark_fetched(&message_log, stream, 0);
    cr_expect_eq(message_log.unfetched_bytes, 200);
    cr_assert(rk_message_log_evict(&message_log, &arena));
    cr_assert_not(rk_message_log_evict(&message_log, &arena));
    cr_expect_null(rk_message_stream_find(stream, 0));
    cr_expect_eq(offset_at(stream, 1), second.offset);
    cr_expect_eq(rk_message_log_find_unfetched(&message_log), stream);
    cr_expect_eq(rk_arena_used(&arena), 200);
}

Test(message_log, a_line_that_is_always_evicted_stays_small) {
    rk_message_stream *stream = line_to(7, 1);
    for (uint64_t number = 0; number < 10000; number++) {
        rk_span span = add(stream, 64);
        cr_assert_eq(offset_at(stream, number), span.offset);
        rk_message_log_mark_fetched(&message_log, stream, number);
        cr_assert(number < 3 || rk_message_log_evict(&message_log, &arena));
    }
    cr_expect_leq(stream->capacity, 16);
}

Test(message_log, an_evicted_message_lasts_for_another_holder) {
    rk_message_stream *stream = line_to(7, 1);
    rk_span on_its_way = add(stream, 100);
    rk_arena_ref(&arena, on_its_way);
    rk_message_log_mark_fetched(&message_log, stream, 0);
    cr_assert(rk_message_log_evict(&message_log, &arena));
    cr_expect_eq(rk_arena_used(&arena), 100);
    rk_arena_unref(&arena, &on_its_way);
    cr_expect_eq(rk_arena_used(&arena), 0);
}

Test(message_log, a_successor_begins_a_line_at_its_start) {
    rk_stream_cursor cursor = {0};
    *rk_stream_cursor_of(&cursor, 1) += 5;
    cr_expect_eq(*rk_stream_cursor_of(&cursor, 1), 5);
    cr_expect_eq(*rk_stream_cursor_of(&cursor, 2), 0);
}
