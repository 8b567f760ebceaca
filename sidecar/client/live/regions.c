#include "client/live/regions.h"

#include <stdlib.h>

#include "base/memory.h"
#include "shm/checksum.h"

enum {
    KNOWN_FLAGS = REKNIT_REGION_PREVIOUS | REKNIT_REGION_FROZEN | REKNIT_REGION_ON_DEVICE |
                  REKNIT_REGION_ON_REQUEST | REKNIT_REGION_UNCOMPARED,
};

#define MOST_REGION_BYTES ((uint64_t)1 << 40)

reknit_status rk_region_read(const reknit_region *given, rk_region *region, rk_error *error) {
    if (!given->name) {
        return RK_FAIL(error, REKNIT_INVALID, "a region has no name");
    }
    unsigned kind = given->flags & ~(REKNIT_REGION_ON_DEVICE | REKNIT_REGION_UNCOMPARED);
    const char *why = NULL;
    if (given->flags & ~(unsigned)KNOWN_FLAGS || (kind & (kind - 1)) != 0) {
        why = "may be only one of previous, frozen and on request";
    } else if (given->size > 0 && !given->address) {
        why = "has no address";
    } else if (given->size > MOST_REGION_BYTES) {
        why = "is larger than 1 TiB";
    }
    if (why) {
        return RK_FAIL(error, REKNIT_INVALID, "the region \"%.200s\" %s", given->name, why);
    }
    /* Checkpoints on disk hold this key, so it must never change. */
    *region = (rk_region){.key = rk_checksum_bytes(0, given->name, strlen(given->name)),
                          .address = given->address,
                          .size = given->size,
                          .flags = given->flags,
                          .stream = given->stream,
                          .image_offset = UINT64_MAX};
    return REKNIT_OK;
}

static reknit_status read_ranks(const reknit_region *given, rk_regions_owner owner,
                                rk_region *region, rk_error *error) {
    bool listed[RK_MAX_RANKS] = {0};
    uint32_t count = 0;
    for (size_t i = 0; i < given->rank_count; i++) {
        int rank = given->ranks[i];
        if (rank < 0 || rank >= owner.size) {
            return RK_FAIL(error, REKNIT_INVALID,
                           "the region \"%.200s\" names rank %d, in a job of %d ranks", given->name,
                           rank, owner.size);
        }
        count += !listed[rank];
        listed[rank] = true;
    }
    if (count == (uint32_t)owner.size) {
        return REKNIT_OK;
    }
    if (!listed[owner.rank] || count < 2) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "the region \"%.200s\" must name rank %d, which lends it, and another. What "
                       "one rank alone has goes in the local part",
                       given->name, owner.rank);
    }
    region->lenders = rk_allocate(count, sizeof *region->lenders);
    for (int rank = 0; rank < owner.size; rank++) {
        if (listed[rank] && rank != owner.rank) {
            region->lenders[region->lender_count++] = (uint32_t)rank;
        }
    }
    return REKNIT_OK;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t first = ((const rk_region *)a)->key;
    uint64_t second = ((const rk_region *)b)->key;
    return (first > second) - (first < second);
}

static bool is_in_image(const rk_region *region) {
    return !region->lenders && !(region->flags & REKNIT_REGION_ON_REQUEST);
}

static void place_in_image(rk_regions *regions, unsigned frozen) {
    for (rk_region *region = regions->items; region < regions->items + regions->count; region++) {
        if (is_in_image(region) && (region->flags & REKNIT_REGION_FROZEN) == frozen) {
            region->image_offset = regions->sizes.image;
            regions->sizes.image += region->size;
            regions->sizes.frozen += frozen ? region->size : 0;
            rk_image_entry entry = {region->key, region->size, region->image_offset};
            rk_put_bytes(&regions->index, &entry, sizeof entry);
        }
    }
}

/* A worker's processes divide the previous bytes that they all have, and each keeps its others. */
static void lay_out(rk_regions *regions, uint64_t processes) {
    uint64_t in_image = 0;
    for (rk_region *region = regions->items; region < regions->items + regions->count; region++) {
        in_image += is_in_image(region);
        regions->sizes.partial += region->lenders ? region->size : 0;
        if (region->flags & REKNIT_REGION_PREVIOUS) {
            region->previous_offset = regions->common_previous;
            regions->common_previous += region->lenders ? 0 : region->size;
            regions->sizes.previous += region->size * (region->lenders ? processes : 1);
            regions->previous_hash += rk_checksum_term(region->size, region->key);
        }
    }
    rk_put_bytes(&regions->index, &in_image, sizeof in_image);
    regions->sizes.image = sizeof in_image + in_image * sizeof(rk_image_entry);
    place_in_image(regions, 0);
    place_in_image(regions, REKNIT_REGION_FROZEN);
}

static reknit_status refuse_same_name(const reknit_region *given, uint64_t key, rk_error *error) {
    while (rk_checksum_bytes(0, given->name, strlen(given->name)) != key) {
        given++;
    }
    return RK_FAIL(error, REKNIT_INVALID, "two regions have the name \"%.200s\"", given->name);
}

reknit_status rk_regions_read(const reknit_region *given, size_t count, rk_regions_owner owner,
                              rk_regions *regions, rk_error *error) {
    *regions = (rk_regions){0};
    if (count > RK_MAX_REGIONS || (count > 0 && !given)) {
        return RK_FAIL(error, REKNIT_INVALID, "the regions are NULL, or more than %d",
                       RK_MAX_REGIONS);
    }
    regions->items = rk_allocate(count + 1, sizeof *regions->items);
    for (; regions->count < count; regions->count++) {
        RK_TRY(rk_region_read(&given[regions->count], &regions->items[regions->count], error));
        if (given[regions->count].ranks) {
            RK_TRY(
                read_ranks(&given[regions->count], owner, &regions->items[regions->count], error));
        }
    }
    qsort(regions->items, count, sizeof *regions->items, compare_keys);
    for (size_t i = 1; i < count; i++) {
        if (regions->items[i].key == regions->items[i - 1].key) {
            return refuse_same_name(given, regions->items[i].key, error);
        }
    }
    lay_out(regions, (uint64_t)owner.processes);
    return REKNIT_OK;
}

void rk_regions_free(rk_regions *regions) {
    for (size_t i = 0; i < regions->count; i++) {
        free(regions->items[i].lenders);
    }
    free(regions->items);
    rk_buffer_free(&regions->index);
    *regions = (rk_regions){0};
}

const rk_region *rk_regions_find(const rk_regions *regions, uint64_t key) {
    rk_region wanted = {.key = key};
    return regions->count == 0
               ? NULL
               : bsearch(&wanted, regions->items, regions->count, sizeof wanted, compare_keys);
}

bool rk_regions_overlap(const rk_regions *regions, const void *bytes, size_t length) {
    for (size_t i = 0; i < regions->count; i++) {
        if (rk_ranges_overlap(regions->items[i].address, regions->items[i].size, bytes, length)) {
            return true;
        }
    }
    return false;
}
