#include "client/live/previous.h"

#include <stdlib.h>

#include "base/copy.h"
#include "base/memory.h"
#include "client/gpu/gpu.h"
#include "client/input_memory.h"
#include "client/live/chunk_checksum.h"
#include "client/live/memory.h"
#include "shm/checksum.h"

bool rk_previous_fits(const reknit_world *world) {
    const rk_live *live = &world->live;
    uint32_t processes = (uint32_t)world->processes;
    return rk_memory_with_previous(live->budget, &live->table.sizes,
                                   (uint32_t)world->size / processes, processes) <= live->spare;
}

uint16_t rk_previous_holder(const reknit_world *world, const rk_region *region, uint64_t offset) {
    if (world->size == world->processes || region->lenders) {
        return RK_ANY_HOLDER;
    }
    return (uint16_t)((region->previous_offset + offset) * (uint64_t)world->processes /
                      world->live.table.common_previous);
}

static reknit_status add_chunks(reknit_world *world, const rk_region *region) {
    rk_previous *previous = &world->live.previous;
    for (uint64_t offset = 0; offset < region->size; offset += RK_STATE_CHUNK_BYTES) {
        uint16_t holder = rk_previous_holder(world, region, offset);
        if (holder == RK_ANY_HOLDER || holder == world->rank % world->processes) {
            rk_previous_chunk chunk = {region->key, region->size, offset, {0}};
            RK_TRY(rk_world_take_input(world, rk_region_chunk_length(region, offset), &chunk.copy));
            previous->chunks =
                rk_grow(previous->chunks, &previous->capacity, previous->count + 1, sizeof chunk);
            previous->chunks[previous->count++] = chunk;
        }
    }
    return REKNIT_OK;
}

static reknit_status lay_out(reknit_world *world) {
    rk_previous *previous = &world->live.previous;
    const rk_regions *table = &world->live.table;
    previous->is_laid_out = false;
    RK_TRY(rk_gpu_await_previous(world));
    for (; previous->count > 0; previous->count--) {
        rk_world_retire_input(world, previous->chunks[previous->count - 1].copy);
    }
    previous->is_kept = rk_previous_fits(world);
    for (size_t i = 0; i < table->count && previous->is_kept; i++) {
        if (table->items[i].flags & REKNIT_REGION_PREVIOUS) {
            RK_TRY(add_chunks(world, &table->items[i]));
        }
    }
    previous->is_laid_out = true;
    previous->hash = table->previous_hash;
    return REKNIT_OK;
}

static bool continues(const rk_previous_chunk *first, const rk_previous_chunk *next) {
    return first->key == next->key && first->offset + first->copy.length == next->offset &&
           first->copy.offset + first->copy.length == next->copy.offset;
}

reknit_status rk_previous_take(reknit_world *world) {
    rk_live *live = &world->live;
    rk_previous *previous = &live->previous;
    if (!previous->is_laid_out || previous->hash != live->table.previous_hash) {
        RK_TRY(lay_out(world));
    }
    rk_gpu_piece *pieces = rk_allocate(previous->count + 1, sizeof *pieces);
    size_t count = 0;
    for (size_t i = 0; i < previous->count; i++) {
        const rk_previous_chunk *chunk = &previous->chunks[i];
        const rk_region *region = rk_regions_find(&live->table, chunk->key);
        const uint8_t *bytes = region->address + chunk->offset;
        bool on_device = region->flags & REKNIT_REGION_ON_DEVICE;
        if (on_device && i > 0 && continues(chunk - 1, chunk)) {
            pieces[count - 1].host.length += chunk->copy.length; /* which saves a launch */
        } else if (on_device) {
            pieces[count++] = (rk_gpu_piece){chunk->copy, bytes, region->stream};
        } else {
            rk_copy(world->input.bytes + chunk->copy.offset, bytes, chunk->copy.length);
        }
    }
    reknit_status status =
        count > 0 ? rk_gpu_copy_previous(world, pieces, count, &live->resident.spent) : REKNIT_OK;
    free(pieces);
    return status;
}

bool rk_previous_is_whole(const rk_live *live) {
    return live->previous.hash == live->table.previous_hash &&
           (live->table.sizes.previous == 0 || (live->previous.is_kept && !live->lacked_previous));
}

static reknit_status subtract_region(reknit_world *world, const rk_region *region,
                                     uint64_t *difference) {
    for (uint64_t offset = 0; offset < region->size; offset += RK_STATE_CHUNK_BYTES) {
        uint64_t now = 0;
        RK_TRY(rk_region_checksum(world, region, offset, rk_region_chunk_length(region, offset),
                                  &now));
        *difference -= rk_checksum_term(now, region->key);
    }
    return REKNIT_OK;
}

reknit_status rk_previous_difference(reknit_world *world, uint64_t *difference) {
    const rk_live *live = &world->live;
    bool is_first = world->rank % world->processes == 0;
    *difference = 0;
    if (!live->previous.is_kept || (!is_first && world->size == world->processes)) {
        return REKNIT_OK; /* a lone worker's first process keeps them all */
    }
    for (size_t i = 0; i < live->previous.count; i++) {
        const rk_previous_chunk *chunk = &live->previous.chunks[i];
        uint64_t then = rk_chunk_checksum(chunk->offset, world->input.bytes + chunk->copy.offset,
                                          chunk->copy.length);
        *difference += rk_checksum_term(then, chunk->key);
    }
    for (size_t i = 0; is_first && i < live->table.count; i++) {
        if (live->table.items[i].flags & REKNIT_REGION_PREVIOUS) {
            RK_TRY(subtract_region(world, &live->table.items[i], difference));
        }
    }
    return REKNIT_OK;
}

static int compare_chunks(const void *a, const void *b) {
    const rk_previous_chunk *first = a;
    const rk_previous_chunk *second = b;
    if (first->key != second->key) {
        return first->key < second->key ? -1 : 1;
    }
    return (first->offset > second->offset) - (first->offset < second->offset);
}

const rk_previous_chunk *rk_previous_find(const rk_previous *previous,
                                          const rk_state_range *range) {
    rk_previous_chunk wanted = {.key = range->key, .offset = range->offset};
    const rk_previous_chunk *found =
        previous->count == 0
            ? NULL
            : bsearch(&wanted, previous->chunks, previous->count, sizeof wanted, compare_chunks);
    return found && found->size == range->size && found->copy.length == range->length ? found
                                                                                      : NULL;
}
