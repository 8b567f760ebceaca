#include "client/queue/partial_result.h"

#include "base/copy.h"

bool rk_partial_result_suits(const rk_destination *to, rk_mapping input) {
    /* Shared memory may hold an input, which must stay intact in case its call runs again. */
    bool shared = (uintptr_t)to->recv - (uintptr_t)input.bytes < input.size;
    return to->signature.kind == RK_CALL_ALLREDUCE && !to->among->id && !to->view && !shared &&
           to->length >= RK_COLD_BYTES;
}

void rk_partial_result_follow(rk_partial_copy *copy, const rk_partial_result *partial,
                              rk_mapping journal, const rk_destination *to) {
    /* Acquire, twice: the offset and length are then this attempt's, and the bytes whole. Or they
     * are a later one's, and rk_partial_result_finish will not count what is copied here. */
    uint64_t attempt = atomic_load_explicit(&partial->attempt, memory_order_acquire);
    uint64_t length = atomic_load_explicit(&partial->length, memory_order_acquire);
    uint64_t offset = atomic_load_explicit(&partial->offset, memory_order_relaxed);
    if (attempt != copy->attempt) {
        *copy = (rk_partial_copy){.attempt = attempt};
    }
    if (attempt == 0 || length <= copy->copied || length > to->length || offset > journal.size ||
        length > journal.size - offset) {
        return;
    }
    rk_copy_cold((uint8_t *)to->recv + copy->copied, journal.bytes + offset + copy->copied,
                 length - copy->copied);
    copy->copied = length;
}

uint64_t rk_partial_result_finish(rk_partial_copy *copy, const rk_partial_result *partial) {
    rk_partial_copy last = *copy;
    *copy = (rk_partial_copy){0};
    /* Relaxed: it was last written before the call was counted as completed. */
    bool held = last.copied > 0 &&
                atomic_load_explicit(&partial->attempt, memory_order_relaxed) == last.attempt;
    return held ? last.copied : 0;
}
