#include "client/queue/input_arena.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

void rk_input_arena_init(rk_input_arena *arena, uint64_t file_size, rk_connection *connection,
                         bool interruptible) {
    *arena = (rk_input_arena){.connection = connection,
                              .interruptible = interruptible,
                              .file_size = file_size,
                              .granted = RK_INPUT_START,
                              .peak = RK_INPUT_START};
    rk_extents_init(&arena->extents, (rk_span){RK_INPUT_START, file_size - RK_INPUT_START});
}

void rk_input_arena_free(rk_input_arena *arena) {
    rk_extents_free(&arena->extents);
    free(arena->allocations);
    free(arena->retired);
}

/* An interrupted wait leaves `asked` set, and the next one takes the answer. */
static reknit_status ask_sidecar(rk_input_arena *arena, uint64_t size, uint32_t in_flight,
                                 rk_packet *reply, rk_error *error) {
    if (!arena->asked) {
        rk_packet request = {.kind = RK_PACKET_GROW, .value = size, .size = in_flight};
        RK_TRY(rk_channel_send(arena->connection->fd, &request, error));
        arena->asked = size;
    }
    return rk_connection_receive(arena->connection, rk_wait_deadline(arena->interruptible), reply,
                                 error);
}

uint64_t rk_input_arena_round_up(const rk_input_arena *arena, uint64_t end) {
    return RK_MIN((end + RK_INPUT_UNIT - 1) / RK_INPUT_UNIT * RK_INPUT_UNIT, arena->file_size);
}

uint64_t rk_input_arena_take_peak(rk_input_arena *arena) {
    uint64_t peak = rk_input_arena_round_up(arena, arena->peak);
    const rk_extents *extents = &arena->extents;
    rk_span last = extents->count > 0 ? extents->free[extents->count - 1] : (rk_span){0};
    bool ends_file = arena->file_size - (last.offset + last.length) < RK_SPAN_ALIGNMENT;
    arena->peak = ends_file ? last.offset : arena->file_size;
    return peak;
}

static reknit_status grow_to(rk_input_arena *arena, uint64_t end, uint32_t in_flight,
                             rk_error *error) {
    uint64_t size = rk_input_arena_round_up(arena, end);
    while (arena->granted < end) {
        rk_packet reply;
        RK_TRY(ask_sidecar(arena, size, in_flight, &reply, error));
        uint64_t answered = arena->asked;
        arena->asked = 0;
        if (reply.status == REKNIT_OK) {
            arena->granted = answered;
        } else if (answered == size && reply.size == in_flight) {
            return RK_FAIL(error, (reknit_status)reply.status, "%s", reply.text);
        }
    }
    return REKNIT_OK;
}

reknit_status rk_input_arena_finish_growth(rk_input_arena *arena, rk_error *error) {
    if (arena->asked) {
        rk_packet reply;
        RK_TRY(ask_sidecar(arena, arena->asked, 0, &reply, error));
        if (reply.status == REKNIT_OK) {
            arena->granted = arena->asked;
        }
        arena->asked = 0;
    }
    return REKNIT_OK;
}

reknit_status rk_input_arena_take(rk_input_arena *arena, uint64_t length, uint32_t in_flight,
                                  rk_span *span, rk_error *error) {
    if (!rk_extents_take(&arena->extents, length, span)) {
        return RK_FAIL(error, REKNIT_NO_MEMORY,
                       "no room for %s in the %s of shared memory for inputs: raise "
                       "reknit.dev/memory, or --memory",
                       rk_text_bytes(length).text, rk_text_bytes(arena->file_size).text);
    }
    reknit_status status = grow_to(arena, span->offset + span->length, in_flight, error);
    if (status != REKNIT_OK) {
        rk_extents_give(&arena->extents, *span);
        *span = (rk_span){0};
    }
    arena->peak = RK_MAX(arena->peak, span->offset + span->length);
    return status;
}

void rk_input_arena_retire(rk_input_arena *arena, rk_span span, reknit_ticket last_reader) {
    if (span.length > 0) {
        arena->retired = rk_grow(arena->retired, &arena->retired_capacity, arena->retired_count + 1,
                                 sizeof *arena->retired);
        arena->retired[arena->retired_count++] = (rk_retired_span){span, last_reader};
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
