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
        if (message_log->lines[i]) {
            *place_of(table, size, &message_log->lines[i]->id) = message_log->lines[i];
        }
    }
    free((void *)message_log->lines);
    message_log->lines = table;
    message_log->table_size = size;
}

rk_message_stream *rk_message_log_stream(rk_message_log *message_log, rk_stream_id id) {
    if (2 * message_log->line_count >= message_log->table_size) {
        grow_table(message_log);
    }
    rk_message_stream **place = place_of(message_log->lines, message_log->table_size, &id);
    if (!*place) {
        *place = rk_allocate(1, sizeof **place);
        (*place)->id = id;
        message_log->line_count++;
    }
    return *place;
}

uint64_t *rk_stream_cursor_of(rk_stream_cursor *bookmark, uint64_t session) {
    if (bookmark->session != session) {
        *bookmark = (rk_stream_cursor){.session = session};
    }
    return &bookmark->next;
}

void rk_message_log_add(rk_message_log *message_log, rk_message_stream *line, rk_message message) {
    if (line->first > line->count / 2) {
        line->count -= line->first;
        line->fetched -= line->first;
        memmove(line->message_log, line->message_log + line->first, line->count * sizeof message);
        line->first = 0;
    }
    message.number = line->end;
    line->end += line->id.channel == RK_STREAM_CHANNEL ? message.span.length : 1;
    line->message_log =
        rk_grow(line->message_log, &line->capacity, line->count + 1, sizeof message);
    line->message_log[line->count++] = message;
    message_log->message_count++;
    message_log->bytes += message.cost;
    message_log->unfetched_bytes += message.cost;
    message_log->unfetched_by_sender[line->id.from % RK_MAX_PROCESSES] += message.cost;
}

const rk_message *rk_message_stream_find(const rk_message_stream *line, uint64_t number) {
    size_t low = line->first;
    size_t high = line->count;
    if (number >= line->end || low == high || number < line->message_log[low].number) {
        return NULL;
    }
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(line->message_log[middle].number <= number ? &low : &high) = middle;
    }
    return &line->message_log[low];
}

static void add_evictable(rk_message_log *message_log, rk_message_stream *line) {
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
    message_log->evictable[message_log->evictable_end++] = line;
}

void rk_message_log_mark_fetched(rk_message_log *message_log, rk_message_stream *line,
                                 uint64_t number) {
    for (; line->fetched < line->count && line->message_log[line->fetched].number <= number;
         line->fetched++) {
        uint64_t cost = line->message_log[line->fetched].cost;
        message_log->unfetched_bytes -= cost;
        message_log->unfetched_by_sender[line->id.from % RK_MAX_PROCESSES] -= cost;
        add_evictable(message_log, line);
    }
}

bool rk_message_log_evict(rk_message_log *message_log, rk_arena *arena) {
    if (message_log->evictable_first == message_log->evictable_end) {
        return false;
    }
    rk_message_stream *line = message_log->evictable[message_log->evictable_first++];
    rk_message *message = &line->message_log[line->first++];
    message_log->message_count--;
    message_log->bytes -= message->cost;
    message_log->has_evicted = true;
    rk_arena_unref(arena, &message->span);
    return true;
}

const rk_message_stream *rk_message_log_find_unfetched(const rk_message_log *message_log) {
    for (size_t i = 0; i < message_log->table_size; i++) {
        const rk_message_stream *line = message_log->lines[i];
        if (line && line->id.channel != RK_STREAM_CHANNEL && line->fetched < line->count) {
            return line;
        }
    }
    return NULL;
}

/* Arrays double as they grow, and keep evicted items for a while. */
uint64_t rk_message_log_overhead(const rk_message_log *message_log) {
    return 4 * message_log->message_count * (sizeof(rk_message) + sizeof(rk_message_stream *)) +
           2 * message_log->line_count * sizeof(rk_message_stream);
}

void rk_message_log_clear(rk_message_log *message_log, rk_arena *arena) {
    rk_span *spans = rk_allocate(message_log->message_count, sizeof *spans);
    size_t count = 0;
    for (size_t i = 0; i < message_log->table_size; i++) {
        rk_message_stream *line = message_log->lines[i];
        if (!line) {
            continue;
        }
        for (size_t k = line->first; k < line->count; k++) {
            spans[count++] = line->message_log[k].span;
        }
        free(line->message_log);
        free(line);
    }
    rk_arena_unref_all(arena, spans, count);
    free(spans);
    free((void *)message_log->evictable);
    free((void *)message_log->lines);
    *message_log = (rk_message_log){0};
}
