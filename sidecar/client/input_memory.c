#include "client/input_memory.h"

#include "base/memory.h"
#include "client/completion.h"

reknit_status rk_world_take_input(reknit_world *world, uint64_t length, rk_span *span) {
    uint32_t in_flight = (uint32_t)(world->calls.started - world->calls.completed);
    reknit_status status =
        rk_input_arena_take(&world->arena, length, in_flight, span, &world->error);
    if (status == REKNIT_UNAVAILABLE) {
        rk_world_hang_up(world);
        return rk_world_check_alive(world);
    }
    return status;
}

void rk_world_retire_input(reknit_world *world, rk_span span) {
    rk_input_arena_retire(&world->arena, span, world->calls.started);
    rk_input_arena_sweep(&world->arena, world->calls.completed);
}

static reknit_status allocate(reknit_world *world, size_t size, void **memory) {
    if (!memory) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`memory` is NULL");
    }
    *memory = NULL;
    RK_TRY(rk_world_check_open(world));
    rk_span span;
    reknit_status status = rk_world_take_input(world, size, &span);
    while (status == REKNIT_NO_MEMORY && !rk_queue_client_is_empty(&world->calls)) {
        RK_TRY(rk_world_await(world, world->calls.started, world->interruptible));
        status = rk_world_take_input(world, size, &span);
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
            rk_world_retire_input(world, arena->allocations[i]);
            arena->allocations[i] = arena->allocations[--arena->allocation_count];
            break;
        }
    }
    pthread_mutex_unlock(&world->lock);
}
