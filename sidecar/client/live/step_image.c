#include "client/live/step_image.h"

#include "client/live/memory.h"
#include "client/live/previous.h"
#include "shm/checksum.h"

/* Without the count, which may vary from run to run, as with the length of a pickle. */
uint64_t rk_step_hash_call(uint64_t hash, const rk_signature *signature) {
    uint64_t words[] = {signature->kind, signature->type, signature->op, signature->key};
    return rk_checksum_bytes(hash, words, sizeof words);
}

reknit_status rk_step_hash_end(reknit_world *world, const rk_destination *to, uint64_t *hash) {
    uint64_t calls = world->live.step_calls.hash;
    uint64_t digest = 0;
    RK_TRY(to ? REKNIT_OK : rk_regions_digest(world, 0, &digest));
    *hash = to ? rk_step_hash_call(calls, &to->signature) : rk_checksum_term(digest, calls);
    return REKNIT_OK;
}

static void add_entry(rk_buffer *index, uint64_t key, uint64_t size, uint64_t *end) {
    rk_image_entry entry = {key, size, *end};
    rk_put_bytes(index, &entry, sizeof entry);
    *end += size;
}

static bool has_previous(const rk_region *region) {
    return region->flags & REKNIT_REGION_PREVIOUS;
}

/* The frozen bytes come last, as in a boundary's image, so the two share them on disk. */
static uint64_t list_regions(rk_live *live) {
    const rk_regions *table = &live->table;
    const rk_region *last = table->items + table->count;
    uint64_t count = 1 + table->count;
    for (const rk_region *region = table->items; region < last; region++) {
        count += has_previous(region);
    }
    uint64_t end = sizeof count + count * sizeof(rk_image_entry);
    rk_put_bytes(&live->step_index, &count, sizeof count);
    add_entry(&live->step_index, RK_STEP_RECORD_KEY, sizeof(rk_step_record), &end);
    for (const rk_region *region = table->items; region < last; region++) {
        if (has_previous(region)) {
            add_entry(&live->step_index, rk_key_of_previous(region->key), region->size, &end);
        }
        if (!(region->flags & REKNIT_REGION_FROZEN)) {
            add_entry(&live->step_index, region->key, region->size, &end);
        }
    }
    for (const rk_region *region = table->items; region < last; region++) {
        if (region->flags & REKNIT_REGION_FROZEN) {
            add_entry(&live->step_index, region->key, region->size, &end);
        }
    }
    return end;
}

reknit_status rk_step_image_lay_out(reknit_world *world, uint64_t *size) {
    rk_live *live = &world->live;
    const rk_destination *awaited = rk_world_oldest_call(world);
    rk_step_record record = {.calls = live->step_calls,
                             .ranks = (uint32_t)world->size,
                             .weights_repeat =
                                 live->changes == REKNIT_CHANGES_NONE || live->sums.count > 0,
                             .at_message = !rk_destination_is_worlds(awaited)};
    rk_buffer_free(&live->step_index);
    *size = 0;
    /* A forward pass on newer weights would change the buffers, and whatever the loss steers. */
    if (!rk_previous_is_whole(live) || live->table.count == 0 || live->table.sizes.partial > 0 ||
        (record.at_message && live->changes != REKNIT_CHANGES_COMPLETE)) {
        return REKNIT_OK;
    }
    RK_TRY(rk_step_hash_end(world, record.at_message ? NULL : awaited, &record.calls.hash));
    *size = list_regions(live);
    rk_put_bytes(&live->step_index, &record, sizeof record);
    return REKNIT_OK;
}

/* `wanted` counts within the region. */
static void export_previous(reknit_world *world, const rk_region *region, rk_span wanted,
                            uint8_t *into, uint64_t *holders) {
    uint64_t end = wanted.offset + wanted.length;
    for (uint64_t at = wanted.offset; at < end;) {
        uint64_t start = at - at % RK_STATE_CHUNK_BYTES;
        rk_state_range range = {.key = region->key,
                                .size = region->size,
                                .offset = start,
                                .length = rk_region_chunk_length(region, start)};
        uint64_t length = RK_MIN(end, start + range.length) - at;
        const rk_previous_chunk *chunk = rk_previous_find(&world->live.previous, &range);
        if (chunk) {
            memcpy(into, world->input.bytes + chunk->copy.offset + at - start, length);
        } else {
            *holders |= UINT64_C(1) << rk_previous_holder(world, region, start) % RK_MAX_PROCESSES;
        }
        at += length;
        into += length;
    }
}

reknit_status rk_step_image_export(reknit_world *world, uint64_t offset, rk_span into,
                                   bool only_previous, uint64_t *holders) {
    const rk_live *live = &world->live;
    const rk_buffer *index = &live->step_index;
    uint8_t *bytes = world->input.bytes + into.offset;
    memset(bytes, 0, into.length);
    *holders = 0;
    if (offset < index->length && !only_previous) {
        memcpy(bytes, index->data + offset, RK_MIN(index->length - offset, into.length));
    }
    for (size_t at = sizeof(uint64_t) + sizeof(rk_image_entry);
         at < index->length - sizeof(rk_step_record); at += sizeof(rk_image_entry)) {
        rk_image_entry entry;
        memcpy(&entry, index->data + at, sizeof entry);
        uint64_t start = RK_MAX(entry.offset, offset);
        uint64_t end = RK_MIN(entry.offset + entry.size, offset + into.length);
        if (start >= end) {
            continue;
        }
        const rk_region *region = rk_regions_find(&live->table, entry.key);
        if (!region) {
            export_previous(world, rk_regions_find(&live->table, rk_key_of_previous(entry.key)),
                            (rk_span){start - entry.offset, end - start}, bytes + start - offset,
                            holders);
        } else if (!only_previous) {
            RK_TRY(rk_region_copy_out(world, region, start - entry.offset,
                                      (rk_span){into.offset + start - offset, end - start}));
        }
    }
    return REKNIT_OK;
}
