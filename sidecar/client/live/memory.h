/* Reads and writes part of a region, which may be on the device. */
#pragma once

#include "client/world.h"

/* Makes live->buffer hold so many bytes, or a chunk if that is less. */
REKNIT_MUST_USE reknit_status rk_live_reserve_buffer(reknit_world *world, uint64_t length);

/* For the status of work on many regions, which after a failure hold a mixture. */
REKNIT_MUST_USE reknit_status rk_live_end_unless_interrupted(reknit_world *world,
                                                             reknit_status status);

/* Copies to `into`, which lies in the input file. */
REKNIT_MUST_USE reknit_status rk_region_copy_out(reknit_world *world, const rk_region *region,
                                                 uint64_t offset, rk_span into);

/* For a region that is about to be written whole. */
void rk_region_prefer_huge_pages(const rk_region *region);

/* For the device, these two use the buffer, which must have room. */
REKNIT_MUST_USE reknit_status rk_region_copy_in(reknit_world *world, const rk_region *region,
                                                uint64_t offset, const uint8_t *bytes,
                                                uint32_t length);
REKNIT_MUST_USE reknit_status rk_region_checksum(reknit_world *world, const rk_region *region,
                                                 uint64_t offset, uint32_t length,
                                                 uint64_t *checksum);

/* Of its 64-bit words, as reknit_add_sum has it. */
REKNIT_MUST_USE reknit_status rk_region_sum(reknit_world *world, const rk_region *region,
                                            uint64_t *sum);

/* Of the table's regions that have just this flag, or none if it is 0, wherever they lie. */
REKNIT_MUST_USE reknit_status rk_regions_digest(reknit_world *world, unsigned flag,
                                                uint64_t *digest);

/* Of all its bytes. */
REKNIT_MUST_USE reknit_status rk_region_digest(reknit_world *world, const rk_region *region,
                                               uint64_t *digest);
