/* manifest.json, which lists a checkpoint's files. */
#pragma once

#include "disk/format.h"

typedef struct {
    rk_disk_name frozen_folder; /* empty if there are no frozen bytes */
    uint32_t count;
    rk_disk_file files[1 + 3 * RK_MAX_WORKERS]; /* by kind, and then by index */
} rk_disk_manifest;

/* Lists the files that a common file calls for. Only its own has a size and a checksum. */
void rk_disk_expect_files(const rk_disk_header *common, uint32_t frozen_shares,
                          rk_disk_manifest *manifest);
uint32_t rk_disk_listed_frozen_shares(const rk_disk_manifest *manifest);

/* Fills an empty buffer. */
void rk_disk_put_manifest(rk_buffer *text, const rk_disk_header *common,
                          const rk_disk_manifest *manifest);

/* RK_DISK_TOO_NEW only if its checksum holds, so that damage cannot pass for a later format. */
REKNIT_MUST_USE reknit_status rk_disk_get_manifest(int folder, const rk_saved_id *id,
                                                   rk_disk_manifest *manifest, rk_error *error);
