#include "client/live/memory.h"

#include <sys/mman.h>

#include "base/copy.h"
#include "client/gpu/gpu.h"
#include "client/input_memory.h"
#include "client/live/chunk_checksum.h"
#include "shm/checksum.h"
#include "shm/mapping.h"

reknit_status rk_live_reserve_buffer(reknit_world *world, uint64_t length) {
    rk_span *buffer = &world->live.buffer;
    length = RK_MIN(length, RK_STATE_CHUNK_BYTES);
    if (buffer->length >= length) {
        return REKNIT_OK;
    }
    rk_span larger;
    RK_TRY(rk_world_take_input(world, RK_MIN(2 * length, RK_STATE_CHUNK_BYTES), &larger));
    rk_world_retire_input(world, *buffer);
    *buffer = larger;
    return REKNIT_OK;
}

reknit_status rk_live_end_unless_interrupted(reknit_world *world, reknit_status status) {
    if (status != REKNIT_OK && status != REKNIT_INTERRUPTED) {
        rk_world_end(world, status, world->error.text);
    }
    return status;
}

static bool is_on_device(const rk_region *region) {
    return region->flags & REKNIT_REGION_ON_DEVICE;
}

reknit_status rk_region_copy_out(reknit_world *world, const rk_region *region, uint64_t offset,
                                 rk_span into) {
    if (is_on_device(region)) {
        return rk_gpu_copy(world, false, into, region->address + offset, region->stream);
    }
    rk_copy(world->input.bytes + into.offset, region->address + offset, into.length);
    return REKNIT_OK;
}

/* A new process has not touched its tensors yet, and small pages' faults would take longer than
 * the transfer. A refusal costs only speed. */
void rk_region_prefer_huge_pages(const rk_region *region) {
    uint64_t before = -(uintptr_t)region->address % RK_HUGE_PAGE;
    if (!is_on_device(region) && region->size >= before + RK_HUGE_PAGE) {
        (void)madvise(region->address + before,
                      (region->size - before) / RK_HUGE_PAGE * RK_HUGE_PAGE, MADV_HUGEPAGE);
    }
}

reknit_status rk_region_copy_in(reknit_world *world, const rk_region *region, uint64_t offset,
                                const uint8_t *bytes, uint32_t length) {
    if (!is_on_device(region)) {
        rk_copy(region->address + offset, bytes, length);
        return REKNIT_OK;
    }
    rk_span staged = {world->live.buffer.offset, length};
    memcpy(world->input.bytes + staged.offset, bytes, length);
    return rk_gpu_copy(world, true, staged, region->address + offset, region->stream);
}

static reknit_status read_on_host(reknit_world *world, const rk_region *region, uint64_t offset,
                                  uint32_t length, const uint8_t **bytes) {
    rk_span staged = {world->live.buffer.offset, length};
    *bytes = is_on_device(region) ? world->input.bytes + staged.offset : region->address + offset;
    return is_on_device(region) ? rk_region_copy_out(world, region, offset, staged) : REKNIT_OK;
}

reknit_status rk_region_checksum(reknit_world *world, const rk_region *region, uint64_t offset,
                                 uint32_t length, uint64_t *checksum) {
    const uint8_t *bytes;
    RK_TRY(read_on_host(world, region, offset, length, &bytes));
    *checksum = rk_chunk_checksum(offset, bytes, length);
    return REKNIT_OK;
}

static uint64_t sum_of_words(const uint8_t *bytes, size_t length) {
    size_t whole = length - length % sizeof(uint64_t);
    uint64_t sum = 0;
    memcpy(&sum, bytes + whole, length - whole);
    for (size_t at = 0; at < whole; at += sizeof sum) {
        uint64_t word;
        memcpy(&word, bytes + at, sizeof word);
        sum += word;
    }
    return sum;
}

reknit_status rk_region_sum(reknit_world *world, const rk_region *region, uint64_t *sum) {
    *sum = 0;
    for (uint64_t offset = 0; offset < region->size; offset += RK_STATE_CHUNK_BYTES) {
        uint32_t length = rk_region_chunk_length(region, offset);
        const uint8_t *bytes;
        RK_TRY(read_on_host(world, region, offset, length, &bytes));
        *sum += sum_of_words(bytes, length);
    }
    return REKNIT_OK;
}

reknit_status rk_region_digest(reknit_world *world, const rk_region *region, uint64_t *digest) {
    *digest = region->size;
    for (uint64_t offset = 0; offset < region->size; offset += RK_STATE_CHUNK_BYTES) {
        uint64_t checksum = 0;
        RK_TRY(rk_region_checksum(world, region, offset, rk_region_chunk_length(region, offset),
                                  &checksum));
        *digest += checksum;
    }
    return REKNIT_OK;
}

reknit_status rk_regions_digest(reknit_world *world, unsigned flag, uint64_t *digest) {
    const rk_regions *table = &world->live.table;
    *digest = 0;
    for (size_t i = 0; i < table->count; i++) {
        uint64_t own = 0;
        if ((table->items[i].flags & ~(unsigned)REKNIT_REGION_ON_DEVICE) == flag) {
            RK_TRY(rk_region_digest(world, &table->items[i], &own));
            *digest += rk_checksum_term(own, table->items[i].key);
        }
    }
    return REKNIT_OK;
}
