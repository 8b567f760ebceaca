#include "sim/world.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

int64_t sim_now;
bool sim_tracing;

static struct {
    uint64_t seed;
    uint64_t draws;
    sim_event *heap;
    size_t event_count;
    size_t event_capacity;
    uint64_t next_order;
    void **blocks;
    size_t block_count;
    size_t block_capacity;
} world;

void sim_world_begin(uint64_t seed) {
    sim_now = 0;
    world.seed = seed;
    world.draws = world.next_order = world.event_count = 0;
}

void sim_world_end(void) {
    while (world.block_count > 0) {
        free(world.blocks[--world.block_count]);
    }
}

void *sim_allocate(size_t size) {
    world.blocks =
        rk_grow(world.blocks, &world.block_capacity, world.block_count + 1, sizeof(void *));
    return world.blocks[world.block_count++] = rk_allocate(1, size);
}

static bool earlier(const sim_event *a, const sim_event *b) {
    return a->time != b->time ? a->time < b->time : a->order < b->order;
}

void sim_after(int64_t delay, sim_event event) {
    RK_ASSERT(delay >= 0);
    event.time = sim_now + delay;
    event.order = world.next_order++;
    world.heap = rk_grow(world.heap, &world.event_capacity, world.event_count + 1, sizeof event);
    size_t at = world.event_count++;
    for (; at > 0 && earlier(&event, &world.heap[(at - 1) / 2]); at = (at - 1) / 2) {
        world.heap[at] = world.heap[(at - 1) / 2];
    }
    world.heap[at] = event;
}

bool sim_next_event(sim_event *event) {
    if (world.event_count == 0) {
        return false;
    }
    sim_event *heap = world.heap;
    *event = heap[0];
    sim_now = event->time;
    sim_event last = heap[--world.event_count];
    size_t at = 0;
    for (size_t child = 1; child < world.event_count; child = 2 * at + 1) {
        child += child + 1 < world.event_count && earlier(&heap[child + 1], &heap[child]);
        if (!earlier(&heap[child], &last)) {
            break;
        }
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = last;
    return true;
}

uint64_t sim_mix(uint64_t a, uint64_t b) {
    uint64_t value = a;
    for (int round = 0; round < 3; round++) {
        value = (value ^ (value >> 32)) * 0xd6e8feb86659fd93 + (round == 0 ? b + 1 : 0);
    }
    return value ^ (value >> 32);
}

uint64_t sim_random(void) {
    return sim_mix(world.seed, world.draws++);
}

uint32_t sim_below(uint32_t limit) {
    return (uint32_t)(sim_random() % limit);
}

int64_t sim_between(int64_t lowest, int64_t highest) {
    return lowest + (int64_t)(sim_random() % (uint64_t)(highest - lowest + 1));
}

bool sim_one_in(uint32_t odds) {
    return sim_below(odds) == 0;
}

int64_t sim_delay(int64_t usual, int64_t rare) {
    return sim_between(0, sim_one_in(8) ? rare : usual);
}

static void print_line(FILE *file, const char *who, const char *format, va_list arguments)
    RK_PRINTF(3, 0);

static void print_line(FILE *file, const char *who, const char *format, va_list arguments) {
    fprintf(file, "%4" PRId64 ".%03" PRId64 "  %-9s ", sim_now / 1000, sim_now % 1000, who);
    vfprintf(file, format, arguments);
    fputc('\n', file);
}

void sim_print(const char *who, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stdout, who, format, arguments);
    va_end(arguments);
}

void sim_violation(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, "VIOLATION", format, arguments);
    va_end(arguments);
    abort();
}
