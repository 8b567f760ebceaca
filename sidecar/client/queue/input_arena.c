#include "client/queue/input_arena.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"
#include "client/world.h"

enum {
    GROWTH_UNIT = 64 * 1024
};

void rk_input_arena_init(rk_input_arena *arena, uint64_t file_size) {
    *arena = (rk_input_arena){.granted = RK_INPUT_START};
    rk_extents_init(&arena->extents, (rk_span){RK_INPUT_START, file_size - RK_INPUT_START});
}

void rk_input_arena_free(rk_input_arena *arena) {
    rk_extents_free(&arena->extents);
    free(arena->allocations);
    free(arena->retired);
}

/* An interrupted wait leaves `asked` set, and the next one takes the answer. */
static reknit_status ask_sidecar(reknit_world *world, uint64_t size, rk_packet *reply) {
    if (!world->arena.asked) {
        rk_packet request = {.kind = RK_PACKET_GROW, .value = size};
        RK_TRY(rk_channel_send(world->connection.fd, &request, &world->error));
        world->arena.asked = size;
    }
    return rk_connection_receive(&world->connection, rk_wait_deadline(world->interruptible), reply,
                                 &world->error);
}

static reknit_status grow_to(reknit_world *world, uint64_t end) {
    rk_input_arena *arena = &world->arena;
    uint64_t size = RK_MIN((end + GROWTH_UNIT - 1) / GROWTH_UNIT * GROWTH_UNIT, world->input.size);
    while (arena->granted < end) {
        rk_packet reply;
        reknit_status status = ask_sidecar(world, size, &reply);
        if (status == REKNIT_UNAVAILABLE) {
            rk_queue_client_hang_up(world);
            return rk_world_check_alive(world);
        }
        RK_TRY(status);
        uint64_t answered = arena->asked;
        arena->asked = 0;
        if (reply.status == REKNIT_OK) {
            arena->granted = answered;
        } else if (answered == size) {
            return RK_FAIL(&world->error, (reknit_status)reply.status, "%s", reply.text);
        }
    }
    return REKNIT_OK;
}

reknit_status rk_input_arena_finish_growth(reknit_world *world) {
    if (world->arena.asked) {
        rk_packet reply;
        RK_TRY(ask_sidecar(world, world->arena.asked, &reply));
        if (reply.status == REKNIT_OK) {
            world->arena.granted = world->arena.asked;
        }
        world->arena.asked = 0;
    }
    return REKNIT_OK;
}

reknit_status rk_input_arena_take(reknit_world *world, uint64_t length, rk_span *span) {
    if (!rk_extents_take(&world->arena.extents, length, span)) {
        return RK_FAIL(&world->error, REKNIT_NO_MEMORY,
                       "no room for %s in the %s of shared memory for inputs: raise "
                       "reknit.dev/memory, or --memory",
                       rk_text_bytes(length).text, rk_text_bytes(world->input.size).text);
    }
    reknit_status status = grow_to(world, span->offset + span->length);
    if (status != REKNIT_OK) {
        rk_extents_give(&world->arena.extents, *span);
        *span = (rk_span){0};
    }
    return status;
}

void rk_input_arena_retire(reknit_world *world, rk_span span) {
    rk_input_arena *arena = &world->arena;
    if (span.length > 0) {
        arena->retired = rk_grow(arena->retired, &arena->retired_capacity, arena->retired_count + 1,
                                 sizeof *arena->retired);
        arena->retired[arena->retired_count++] = (rk_retired_span){span, world->calls.started};
        rk_input_arena_sweep(arena, world->calls.completed);
    }
}

void rk_input_arena_sweep(rk_input_arena *arena, reknit_ticket completed) {
    size_t freed = 0;
    while (freed < arena->retired_count && arena->retired[freed].last_reader <= completed) {
        rk_extents_give(&arena->extents, arena->retired[freed++].span);
    }
    if (freed > 0) {
        arena->retired_count -= freed;
        memmove(arena->retired, arena->retired + freed,
                arena->retired_count * sizeof *arena->retired);
    }
}

static reknit_status allocate(reknit_world *world, size_t size, void **memory) {
    if (!memory) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`memory` is NULL");
    }
    *memory = NULL;
    RK_TRY(rk_world_check_open(world));
    rk_span span;
    reknit_status status = rk_input_arena_take(world, size, &span);
    if (status == REKNIT_NO_MEMORY && !rk_queue_client_is_empty(&world->calls)) {
        RK_TRY(rk_queue_client_await(world, world->calls.started, world->interruptible));
        status = rk_input_arena_take(world, size, &span);
    }
    if (status == REKNIT_OK && size > 0) {
        rk_input_arena *arena = &world->arena;
        arena->allocations = rk_grow(arena->allocations, &arena->allocation_capacity,
                                     arena->allocation_count + 1, sizeof span);
        arena->allocations[arena->allocation_count++] = span;
        *memory = world->input.bytes + span.offset;
    }
    return status;
}

reknit_status reknit_alloc(void **memory, size_t size, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, allocate(world, size, memory));
}

void reknit_free(void *memory, reknit_world *world) {
    if (!memory || rk_world_enter(world) != REKNIT_OK) {
        return;
    }
    rk_input_arena *arena = &world->arena;
    for (size_t i = arena->allocation_count; i-- > 0;) {
        if (world->input.bytes + arena->allocations[i].offset == memory) {
            rk_input_arena_retire(world, arena->allocations[i]);
            arena->allocations[i] = arena->allocations[--arena->allocation_count];
            break;
        }
    }
    pthread_mutex_unlock(&world->lock);
}
