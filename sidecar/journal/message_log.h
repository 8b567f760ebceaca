/* The messages that this member's ranks have sent in one segment of the job: its set-up, or the
 * time since the last checkpoint. The sender keeps them, so a receiver can fetch them again.
 *
 * A stream is the messages from one rank to another on one channel, numbered from 0. On a relay's
 * channel, each byte has a number. */
#pragma once

#include "journal/arena.h"
#include "protocol/recovery/journal_state.h"

/* The channels of calls are odd. */
#define RK_RELAY_CHANNEL 0
#define RK_PROGRESS_CHANNEL 2 /* see messages/progress.h */

typedef struct {
    uint64_t number;
    uint64_t calls; /* its sender's in this segment, with the one that sent it; 0 for a relay's */
    rk_signature signature;
    rk_span span;
    uint64_t cost;       /* its share of the span, which messages to several ranks have in common */
    bool is_nccl_marker; /* empty: NCCL ran the call, and the sender has its result */
} rk_message;

/* How far one session has come on a stream. A restarted trainer begins at 0. */
typedef struct {
    uint64_t session;
    uint64_t next;
} rk_stream_cursor;

typedef struct {
    rk_stream_id id;
    rk_message *messages;
    size_t first;   /* those before it were evicted */
    size_t fetched; /* the receiver has had those before it */
    size_t count;
    size_t capacity;
    uint64_t end; /* the number after the last message's */
    rk_stream_cursor sending;
    rk_stream_cursor receiving;
} rk_message_stream;

/* {0} is an empty one. */
typedef struct {
    rk_message_stream **streams; /* open addressing */
    size_t stream_count;
    size_t table_size;
    /* The stream of each message that may be evicted, in the order of their fetching. Memory is so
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
    uint64_t *progress; /* by rank, or NULL: the calls that it is known to have made */
} rk_message_log;

/* Makes the stream if it is new. It lasts until the log is cleared. */
rk_message_stream *rk_message_log_stream(rk_message_log *message_log, rk_stream_id id);

uint64_t *rk_stream_cursor_of(rk_stream_cursor *cursor, uint64_t session);

/* Takes the span over, and gives the message the stream's next number. */
void rk_message_log_add(rk_message_log *message_log, rk_message_stream *stream, rk_message message);

/* The message that has this number. NULL if it is evicted or, from stream->end on, yet to be sent.
 */
const rk_message *rk_message_stream_find(const rk_message_stream *stream, uint64_t number);

/* The receiver has come to this number, so the messages up to it may be evicted. */
void rk_message_log_mark_fetched(rk_message_log *message_log, rk_message_stream *stream,
                                 uint64_t number);

static inline bool rk_message_log_has_unfetched(const rk_message_log *message_log,
                                                uint32_t sender) {
    return message_log->unfetched_by_sender[sender % RK_MAX_PROCESSES] > 0;
}

/* Evicts the message that was fetched first. False if there is none. */
bool rk_message_log_evict(rk_message_log *message_log, rk_arena *arena);

/* A stream, other than a relay's, with a message that was never fetched; or NULL. */
const rk_message_stream *rk_message_log_find_unfetched(const rk_message_log *message_log);

/* The memory that the log takes beside the messages' bytes. */
uint64_t rk_message_log_overhead(const rk_message_log *message_log);

/* The rank has made at least so many calls in this segment. */
void rk_message_log_note_progress(rk_message_log *message_log, uint32_t rank, uint64_t calls);
uint64_t rk_message_log_progress(const rk_message_log *message_log, uint32_t rank);

/* Leaves {0}. */
void rk_message_log_clear(rk_message_log *message_log, rk_arena *arena);
