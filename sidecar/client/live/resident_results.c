#include "client/live/resident_results.h"

#include <stdlib.h>

#include "base/memory.h"

bool rk_resident_results_allow(const reknit_world *world, const void *recv, size_t size) {
    const rk_resident_results *results = &world->live.resident;
    bool allowed = world->all_have_nccl && results->follow_boundary && world->live.table.count > 0;
    for (size_t i = 0; allowed && i < results->current.count; i++) {
        const rk_resident_buffer *taken = &results->current.items[i];
        allowed = !rk_ranges_overlap(taken->address, taken->size, recv, size);
    }
    return allowed;
}

void rk_resident_results_note(rk_resident_results *results, const rk_destination *to) {
    rk_resident_buffers *current = &results->current;
    if (rk_call_ends_segment(to->signature.kind)) {
        rk_resident_buffers spent = *current;
        *current = results->spent;
        current->count = 0;
        results->spent = spent;
        results->follow_boundary = rk_signature_is_boundary(&to->signature);
    } else if (to->resident) {
        current->items =
            rk_grow(current->items, &current->capacity, current->count + 1, sizeof *current->items);
        current->items[current->count++] = (rk_resident_buffer){to->recv, to->length};
    }
}

void rk_resident_results_free(rk_resident_results *results) {
    free(results->current.items);
    free(results->spent.items);
}

bool reknit_can_be_resident(const void *recv, size_t size, reknit_world *world) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool allowed = rk_resident_results_allow(world, recv, size);
    pthread_mutex_unlock(&world->lock);
    return allowed;
}
