#include "client/live/samples.h"

#include "base/memory.h"
#include "client/live/memory.h"

reknit_status rk_samples_add(reknit_world *world, const reknit_region *pieces, size_t count,
                             const reknit_region *copy) {
    rk_samples *samples = &world->live.samples;
    if (!copy || (count > 0 && !pieces)) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`pieces` or `copy` is NULL");
    }
    rk_region rest;
    RK_TRY(rk_region_read(copy, &rest, &world->error));
    RK_TRY(rk_live_reserve_buffer(world, rest.size));
    for (size_t i = 0; i < count; i++) {
        rk_sample sample = {.copy = rest};
        RK_TRY(rk_region_read(&pieces[i], &sample.piece, &world->error));
        if (sample.piece.size > rest.size) {
            return RK_FAIL(&world->error, REKNIT_INVALID, "`copy` is smaller than the pieces");
        }
        sample.copy.size = sample.piece.size;
        samples->items =
            rk_grow(samples->items, &samples->capacity, samples->count + 1, sizeof sample);
        samples->items[samples->count++] = sample;
        rest.address += sample.piece.size;
        rest.size -= sample.piece.size;
    }
    return REKNIT_OK;
}

reknit_status rk_samples_are_current(reknit_world *world, bool *equal) {
    const rk_samples *samples = &world->live.samples;
    *equal = true;
    for (size_t i = 0; *equal && i < samples->count; i++) {
        uint64_t now = 0;
        uint64_t then = 0;
        RK_TRY(rk_region_digest(world, &samples->items[i].piece, &now));
        RK_TRY(rk_region_digest(world, &samples->items[i].copy, &then));
        *equal = now == then;
    }
    return REKNIT_OK;
}
