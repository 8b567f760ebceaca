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
} rk_line_id;

typedef struct {
    uint64_t number;
    rk_signature signature;
    rk_span span;
    uint64_t cost; /* its share of the span, which letters to several ranks have in common */
    bool
        is_receipt; /* it is empty, and says that NCCL ran the call and the sender has its result */
} rk_letter;

/* How far one life of a trainer has come on a line. Its successor begins at 0. */
typedef struct {
    uint64_t life;
    uint64_t next;
} rk_bookmark;

typedef struct {
    rk_line_id id;
    rk_letter *letters;
    size_t first;   /* those before it were evicted */
    size_t fetched; /* the receiver has had those before it */
    size_t count;
    size_t capacity;
    uint64_t end; /* the number after the last letter's */
    rk_bookmark sending;
    rk_bookmark receiving;
} rk_line;

/* Sums over messages. Those of all senders and all receivers are equal at a checkpoint. */
typedef struct {
    uint64_t count;
    uint64_t hash;
} rk_tally;

/* {0} is an empty one. */
typedef struct {
    rk_line **lines; /* open addressing */
    size_t line_count;
    size_t table_size;
    /* The line of each letter that may be evicted, in the order of their fetching. Memory is so
     * freed much as it was taken, which leaves few gaps. */
    rk_line **evictable;
    size_t evictable_first;
    size_t evictable_end;
    size_t evictable_capacity;
    uint64_t letter_count;
    uint64_t bytes;
    uint64_t unfetched_bytes;
    uint64_t unfetched_by_sender[RK_MAX_PROCESSES]; /* a pod's ranks differ in their remainders */
    bool has_evicted;
    rk_tally sent;
} rk_letters;

/* Makes the line if it is new. It lasts until the letters are cleared. */
rk_line *rk_letters_line(rk_letters *letters, rk_line_id id);

uint64_t *rk_bookmark_of(rk_bookmark *bookmark, uint64_t life);

/* Takes the span over, and gives the letter the line's next number. */
void rk_letters_add(rk_letters *letters, rk_line *line, rk_letter letter);

/* The letter that has this number. NULL if it is evicted or, from line->end on, yet to be sent. */
const rk_letter *rk_line_find(const rk_line *line, uint64_t number);

/* The receiver has come to this number, so the letters up to it may be evicted. */
void rk_letters_mark_fetched(rk_letters *letters, rk_line *line, uint64_t number);

static inline bool rk_letters_await_fetching(const rk_letters *letters, uint32_t sender) {
    return letters->unfetched_by_sender[sender % RK_MAX_PROCESSES] > 0;
}

/* Gives up the letter that was fetched first. False if there is none. */
bool rk_letters_evict(rk_letters *letters, rk_arena *arena);

/* A line, other than a stream, with a letter that was never fetched; or NULL. */
const rk_line *rk_letters_find_unfetched(const rk_letters *letters);

/* What they take beside their bytes. */
uint64_t rk_letters_overhead(const rk_letters *letters);

/* Leaves {0}. */
void rk_letters_clear(rk_letters *letters, rk_arena *arena);
