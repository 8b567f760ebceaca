/* The messages that this member's ranks have sent in one stretch of the job: its set-up, or the
 * time since the last checkpoint. The sender keeps them, so a receiver can fetch them again.
 *
 * A line is the messages from one rank to another on one channel, numbered from 0. On a stream,
 * each byte has a number. */
#pragma once

#include "journal/arena.h"

#define RK_STREAM_CHANNEL 0

typedef struct {
    uint64_t channel;
    uint32_t from;
    uint32_t to;
} rk_stream_id;

typedef struct {
    uint64_t number;
    rk_signature signature;
    rk_span span;
    uint64_t cost; /* its share of the span, which letters to several ranks have in common */
    bool
        is_receipt; /* it is empty, and says that NCCL ran the call and the sender has its result */
} rk_message;

/* How far one life of a trainer has come on a line. Its successor begins at 0. */
typedef struct {
    uint64_t session;
    uint64_t next;
} rk_stream_cursor;

typedef struct {
    rk_stream_id id;
    rk_message *message_log;
    size_t first;   /* those before it were evicted */
    size_t fetched; /* the receiver has had those before it */
    size_t count;
    size_t capacity;
    uint64_t end; /* the number after the last letter's */
    rk_stream_cursor sending;
    rk_stream_cursor receiving;
} rk_message_stream;

/* Sums over messages. Those of all senders and all receivers are equal at a checkpoint. */
typedef struct {
    uint64_t count;
    uint64_t hash;
} rk_message_count;

/* {0} is an empty one. */
typedef struct {
    rk_message_stream **lines; /* open addressing */
    size_t line_count;
    size_t table_size;
    /* The line of each letter that may be evicted, in the order of their fetching. Memory is so
     * freed much as it was taken, which leaves few gaps. */
    rk_message_stream **evictable;
    size_t evictable_first;
    size_t evictable_end;
    size_t evictable_capacity;
    uint64_t message_count;
    uint64_t bytes;
    uint64_t unfetched_bytes;
    uint64_t unfetched_by_sender[RK_MAX_PROCESSES]; /* a pod's ranks differ in their remainders */
    bool has_evicted;
    rk_message_count sent;
} rk_message_log;

/* Makes the line if it is new. It lasts until the letters are cleared. */
rk_message_stream *rk_message_log_stream(rk_message_log *message_log, rk_stream_id id);

uint64_t *rk_stream_cursor_of(rk_stream_cursor *bookmark, uint64_t session);

/* Takes the span over, and gives the letter the line's next number. */
void rk_message_log_add(rk_message_log *message_log, rk_message_stream *line, rk_message message);

/* The letter that has this number. NULL if it is evicted or, from line->end on, yet to be sent. */
const rk_message *rk_message_stream_find(const rk_message_stream *line, uint64_t number);

/* The receiver has come to this number, so the letters up to it may be evicted. */
void rk_message_log_mark_fetched(rk_message_log *message_log, rk_message_stream *line,
                                 uint64_t number);

static inline bool rk_message_log_await_fetching(const rk_message_log *message_log,
                                                 uint32_t sender) {
    return message_log->unfetched_by_sender[sender % RK_MAX_PROCESSES] > 0;
}

/* Gives up the letter that was fetched first. False if there is none. */
bool rk_message_log_evict(rk_message_log *message_log, rk_arena *arena);

/* A line, other than a stream, with a letter that was never fetched; or NULL. */
const rk_message_stream *rk_message_log_find_unfetched(const rk_message_log *message_log);

/* What they take beside their bytes. */
uint64_t rk_message_log_overhead(const rk_message_log *message_log);

/* Leaves {0}. */
void rk_message_log_clear(rk_message_log *message_log, rk_arena *arena);
