#include "journal/letters.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

enum {
    FIRST_TABLE_SIZE = 64
};

static rk_line **place_of(rk_line **table, size_t size, const rk_line_id *id) {
    size_t place = XXH3_64bits(id, sizeof *id) % size;
    while (table[place] && memcmp(&table[place]->id, id, sizeof *id) != 0) {
        place = (place + 1) % size;
    }
    return &table[place];
}

static void grow_table(rk_letters *letters) {
    size_t size = RK_MAX(FIRST_TABLE_SIZE, 2 * letters->table_size);
    rk_line **table = (rk_line **)rk_allocate(size, sizeof(rk_line *));
    for (size_t i = 0; i < letters->table_size; i++) {
        if (letters->lines[i]) {
            *place_of(table, size, &letters->lines[i]->id) = letters->lines[i];
        }
    }
    free((void *)letters->lines);
    letters->lines = table;
    letters->table_size = size;
}

rk_line *rk_letters_line(rk_letters *letters, rk_line_id id) {
    if (2 * letters->line_count >= letters->table_size) {
        grow_table(letters);
    }
    rk_line **place = place_of(letters->lines, letters->table_size, &id);
    if (!*place) {
        *place = rk_allocate(1, sizeof **place);
        (*place)->id = id;
        letters->line_count++;
    }
    return *place;
}

uint64_t *rk_bookmark_of(rk_bookmark *bookmark, uint64_t life) {
    if (bookmark->life != life) {
        *bookmark = (rk_bookmark){.life = life};
    }
    return &bookmark->next;
}

void rk_letters_add(rk_letters *letters, rk_line *line, rk_letter letter) {
    if (line->first > line->count / 2) {
        line->count -= line->first;
        line->fetched -= line->first;
        memmove(line->letters, line->letters + line->first, line->count * sizeof letter);
        line->first = 0;
    }
    letter.number = line->end;
    line->end += line->id.channel == RK_STREAM_CHANNEL ? letter.span.length : 1;
    line->letters = rk_grow(line->letters, &line->capacity, line->count + 1, sizeof letter);
    line->letters[line->count++] = letter;
    letters->letter_count++;
    letters->bytes += letter.cost;
    letters->unfetched_bytes += letter.cost;
    letters->unfetched_by_sender[line->id.from % RK_MAX_PROCESSES] += letter.cost;
}

const rk_letter *rk_line_find(const rk_line *line, uint64_t number) {
    size_t low = line->first;
    size_t high = line->count;
    if (number >= line->end || low == high || number < line->letters[low].number) {
        return NULL;
    }
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(line->letters[middle].number <= number ? &low : &high) = middle;
    }
    return &line->letters[low];
}

static void add_evictable(rk_letters *letters, rk_line *line) {
    if (letters->evictable_first > letters->evictable_end / 2) {
        letters->evictable_end -= letters->evictable_first;
        memmove((void *)letters->evictable, (void *)(letters->evictable + letters->evictable_first),
                letters->evictable_end * sizeof(rk_line *));
        letters->evictable_first = 0;
    }
    letters->evictable =
        (rk_line **)rk_grow((void *)letters->evictable, &letters->evictable_capacity,
                            letters->evictable_end + 1, sizeof(rk_line *));
    letters->evictable[letters->evictable_end++] = line;
}

void rk_letters_mark_fetched(rk_letters *letters, rk_line *line, uint64_t number) {
    for (; line->fetched < line->count && line->letters[line->fetched].number <= number;
         line->fetched++) {
        uint64_t cost = line->letters[line->fetched].cost;
        letters->unfetched_bytes -= cost;
        letters->unfetched_by_sender[line->id.from % RK_MAX_PROCESSES] -= cost;
        add_evictable(letters, line);
    }
}

bool rk_letters_evict(rk_letters *letters, rk_arena *arena) {
    if (letters->evictable_first == letters->evictable_end) {
        return false;
    }
    rk_line *line = letters->evictable[letters->evictable_first++];
    rk_letter *letter = &line->letters[line->first++];
    letters->letter_count--;
    letters->bytes -= letter->cost;
    letters->has_evicted = true;
    rk_arena_give(arena, &letter->span);
    return true;
}

const rk_line *rk_letters_find_unfetched(const rk_letters *letters) {
    for (size_t i = 0; i < letters->table_size; i++) {
        const rk_line *line = letters->lines[i];
        if (line && line->id.channel != RK_STREAM_CHANNEL && line->fetched < line->count) {
            return line;
        }
    }
    return NULL;
}

/* Arrays double as they grow, and keep evicted items for a while. */
uint64_t rk_letters_overhead(const rk_letters *letters) {
    return 4 * letters->letter_count * (sizeof(rk_letter) + sizeof(rk_line *)) +
           2 * letters->line_count * sizeof(rk_line);
}

void rk_letters_clear(rk_letters *letters, rk_arena *arena) {
    rk_span *spans = rk_allocate(letters->letter_count, sizeof *spans);
    size_t count = 0;
    for (size_t i = 0; i < letters->table_size; i++) {
        rk_line *line = letters->lines[i];
        if (!line) {
            continue;
        }
        for (size_t k = line->first; k < line->count; k++) {
            spans[count++] = line->letters[k].span;
        }
        free(line->letters);
        free(line);
    }
    rk_arena_give_all(arena, spans, count);
    free(spans);
    free((void *)letters->evictable);
    free((void *)letters->lines);
    *letters = (rk_letters){0};
}
