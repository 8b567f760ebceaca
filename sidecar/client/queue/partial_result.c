#include "client/queue/partial_result.h"

#include "base/copy.h"
#include "client/world.h"

bool rk_partial_result_suits(const reknit_world *world, const rk_destination *to) {
    /* Shared memory may hold an input, which must stay intact in case its call runs again. */
    bool shared = (uintptr_t)to->recv - (uintptr_t)world->input.bytes < world->input.size;
    return to->signature.kind == RK_CALL_ALLREDUCE && !to->among->id && !to->view && !shared &&
           to->length >= RK_COLD_BYTES;
}

void rk_partial_result_follow(reknit_world *world) {
    rk_queue_client *calls = &world->calls;
    size_t index = calls->completed % RK_QUEUE_SLOTS;
    const rk_destination *to = &calls->destinations[index];
    if (rk_queue_client_is_empty(calls) || !rk_partial_result_suits(world, to)) {
        return;
    }
    /* Acquire, twice: the offset and length are then this attempt's, and the bytes whole. Or they
     * are a later one's, and rk_partial_result_finish will not count what is copied here. */
    const rk_partial_result *partial = &calls->queue->slots[index].partial_result;
    uint64_t attempt = atomic_load_explicit(&partial->attempt, memory_order_acquire);
    uint64_t length = atomic_load_explicit(&partial->length, memory_order_acquire);
    uint64_t offset = atomic_load_explicit(&partial->offset, memory_order_relaxed);
    rk_partial_copy *start = &calls->partial_copy;
    if (attempt != start->attempt) {
        *start = (rk_partial_copy){.attempt = attempt};
    }
    if (attempt == 0 || length <= start->copied || length > to->length ||
        offset > world->journal.size || length > world->journal.size - offset) {
        return;
    }
    rk_copy_cold((uint8_t *)to->recv + start->copied, world->journal.bytes + offset + start->copied,
                 length - start->copied);
    start->copied = length;
}

uint64_t rk_partial_result_finish(reknit_world *world) {
    rk_queue_client *calls = &world->calls;
    rk_partial_copy start = calls->partial_copy;
    calls->partial_copy = (rk_partial_copy){0};
    const rk_partial_result *partial =
        &calls->queue->slots[calls->completed % RK_QUEUE_SLOTS].partial_result;
    /* Relaxed: it was last written before the call was counted as completed. */
    bool held = start.copied > 0 &&
                atomic_load_explicit(&partial->attempt, memory_order_relaxed) == start.attempt;
    return held ? start.copied : 0;
}
