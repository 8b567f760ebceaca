/* manifest.json, and the checking of a checkpoint against it. */
#pragma once

#include "disk/format.h"

typedef struct {
    uint32_t count;
    rk_disk_part parts[1 + RK_MAX_WORKERS]; /* the common file, and then by slot */
} rk_disk_manifest;

/* Fills an empty buffer. All who seal one checkpoint get the same bytes. */
void rk_disk_put_manifest(rk_buffer *text, const rk_saved_id *id, uint32_t workers,
                          const rk_disk_manifest *manifest);

/* RK_DISK_TOO_NEW only if its checksum holds, so that damage cannot pass for a later format. */
REKNIT_MUST_USE reknit_status rk_disk_get_manifest(int folder, const rk_saved_id *id,
                                                   rk_disk_manifest *manifest, rk_error *error);

typedef enum {
    RK_DISK_HEADERS,
    RK_DISK_EVERY_BYTE
} rk_disk_depth;

/* Checks the manifest and all of its files, and gives the common file's header. */
REKNIT_MUST_USE reknit_status rk_disk_verify(int folder, const rk_saved_id *id, rk_disk_depth depth,
                                             rk_disk_header *common, rk_error *error);
