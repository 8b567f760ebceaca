#include "journal/message_log.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

enum {
    FIRST_TABLE_SIZE = 64
};

static rk_message_stream **place_of(rk_message_stream **table, size_t size,
                                    const rk_stream_id *id) {
    size_t place = XXH3_64bits(id, sizeof *id) % size;
    while (table[place] && memcmp(&table[place]->id, id, sizeof *id) != 0) {
        place = (place + 1) % size;
    }
    return &table[place];
}

static void grow_table(rk_message_log *message_log) {
    size_t size = RK_MAX(FIRST_TABLE_SIZE, 2 * message_log->table_size);
    rk_message_stream **table =
        (rk_message_stream **)rk_allocate(size, sizeof(rk_message_stream *));
    for (size_t i = 0; i < message_log->table_size; i++) {
        if (message_log->streams[i]) {
            *place_of(table, size, &message_log->streams[i]->id) = message_log->streams[i];
        }
    }
    free((void *)message_log->streams);
    message_log->streams = table;
    message_log->table_size = size;
}

rk_message_stream *rk_message_log_stream(rk_message_log *message_log, rk_stream_id id) {
    if (2 * message_log->stream_count >= message_log->table_size) {
        grow_table(message_log);
    }
    rk_message_stream **place = place_of(message_log->streams, message_log->table_size, &id);
    if (!*place) {
        *place = rk_allocate(1, sizeof **place);
        (*place)->id = id;
        message_log->stream_count++;
    }
    return *place;
}

uint64_t *rk_stream_cursor_of(rk_stream_cursor *cursor, uint64_t session) {
    if (cursor->session != session) {
        *cursor = (rk_stream_cursor){.session = session};
    }
    return &cursor->next;
}

void rk_message_log_add(rk_message_log *message_log, rk_message_stream *stream,
                        rk_message message) {
    if (stream->first > stream->count / 2) {
        stream->count -= stream->first;
        stream->fetched -= stream->first;
        memmove(stream->messages, stream->messages + stream->first, stream->count * sizeof message);
        stream->first = 0;
    }
    message.number = stream->end;
    stream->end += stream->id.channel == RK_RELAY_CHANNEL ? message.span.length : 1;
    stream->messages =
        rk_grow(stream->messages, &stream->capacity, stream->count + 1, sizeof message);
    stream->messages[stream->count++] = message;
    message_log->message_count++;
    message_log->bytes += message.cost;
    message_log->unfetched_bytes += message.cost;
    message_log->unfetched_by_sender[stream->id.from % RK_MAX_PROCESSES] += message.cost;
}

const rk_message *rk_message_stream_find(const rk_message_stream *stream, uint64_t number) {
    size_t low = stream->first;
    size_t high = stream->count;
    if (number >= stream->end || low == high || number < stream->messages[low].number) {
        return NULL;
    }
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(stream->messages[middle].number <= number ? &low : &high) = middle;
    }
    return &stream->messages[low];
}

static void add_evictable(rk_message_log *message_log, rk_message_stream *stream) {
    if (message_log->evictable_first > message_log->evictable_end / 2) {
        message_log->evictable_end -= message_log->evictable_first;
        memmove((void *)message_log->evictable,
                (void *)(message_log->evictable + message_log->evictable_first),
                message_log->evictable_end * sizeof(rk_message_stream *));
        message_log->evictable_first = 0;
    }
    message_log->evictable = (rk_message_stream **)rk_grow(
        (void *)message_log->evictable, &message_log->evictable_capacity,
        message_log->evictable_end + 1, sizeof(rk_message_stream *));
    message_log->evictable[message_log->evictable_end++] = stream;
}

void rk_message_log_mark_fetched(rk_message_log *message_log, rk_message_stream *stream,
                                 uint64_t number) {
    for (; stream->fetched < stream->count && stream->messages[stream->fetched].number <= number;
         stream->fetched++) {
        uint64_t cost = stream->messages[stream->fetched].cost;
        message_log->unfetched_bytes -= cost;
        message_log->unfetched_by_sender[stream->id.from % RK_MAX_PROCESSES] -= cost;
        add_evictable(message_log, stream);
    }
}

bool rk_message_log_evict(rk_message_log *message_log, rk_arena *arena) {
    if (message_log->evictable_first == message_log->evictable_end) {
        return false;
    }
    rk_message_stream *stream = message_log->evictable[message_log->evictable_first++];
    rk_message *message = &stream->messages[stream->first++];
    message_log->message_count--;
    message_log->bytes -= message->cost;
    message_log->has_evicted = true;
    rk_arena_unref(arena, &message->span);
    return true;
}

const rk_message_stream *rk_message_log_find_unfetched(const rk_message_log *message_log) {
    for (size_t i = 0; i < message_log->table_size; i++) {
        const rk_message_stream *stream = message_log->streams[i];
        if (stream && stream->id.channel != RK_RELAY_CHANNEL && stream->fetched < stream->count) {
            return stream;
        }
    }
    return NULL;
}

/* Arrays double as they grow, and keep evicted items for a while. */
uint64_t rk_message_log_overhead(const rk_message_log *message_log) {
    return 4 * message_log->message_count * (sizeof(rk_message) + sizeof(rk_message_stream *)) +
           2 * message_log->stream_count * sizeof(rk_message_stream);
}

void rk_message_log_note_progress(rk_message_log *message_log, uint32_t rank, uint64_t calls) {
    if (rank >= RK_MAX_RANKS || calls <= rk_message_log_progress(message_log, rank)) {
        return;
    }
    if (!message_log->progress) {
        message_log->progress = rk_allocate(RK_MAX_RANKS, sizeof *message_log->progress);
    }
    message_log->progress[rank] = calls;
}

uint64_t rk_message_log_progress(const rk_message_log *message_log, uint32_t rank) {
    return message_log->progress && rank < RK_MAX_RANKS ? message_log->progress[rank] : 0;
}

void rk_message_log_clear(rk_message_log *message_log, rk_arena *arena) {
    rk_span *spans = rk_allocate(message_log->message_count, sizeof *spans);
    size_t count = 0;
    for (size_t i = 0; i < message_log->table_size; i++) {
        rk_message_stream *stream = message_log->streams[i];
        if (!stream) {
            continue;
        }
        for (size_t k = stream->first; k < stream->count; k++) {
            spans[count++] = stream->messages[k].span;
        }
        free(stream->messages);
        free(stream);
    }
    rk_arena_unref_all(arena, spans, count);
    free(spans);
    free(message_log->progress);
    free((void *)message_log->evictable);
    free((void *)message_log->streams);
    *message_log = (rk_message_log){0};
}
