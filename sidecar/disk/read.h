/* Reads a checkpoint's files, checking each against the manifest. */
#pragma once

#include "disk/manifest.h"

typedef struct {
    int folder;
    int frozen_folder; /* -1 if it has none, or that is missing */
    rk_disk_manifest manifest;
    rk_disk_header common;
} rk_stored_checkpoint;

/* Reads the manifest and the common file's header. Close it even if this fails. */
REKNIT_MUST_USE reknit_status rk_stored_open(rk_stored_checkpoint *stored, int root,
                                             const rk_saved_id *id, rk_error *error);

/* The same for a folder with no manifest. It makes one, in memory, from the files' headers. */
REKNIT_MUST_USE reknit_status rk_stored_open_uncommitted(rk_stored_checkpoint *stored, int root,
                                                         const rk_saved_id *id, rk_error *error);

/* Writes that manifest. Another worker's serves as well. */
REKNIT_MUST_USE reknit_status rk_stored_write_manifest(const rk_stored_checkpoint *stored,
                                                       rk_error *error);

void rk_stored_close(rk_stored_checkpoint *stored);

typedef enum {
    RK_DISK_HEADERS,
    RK_DISK_EVERY_BYTE
} rk_disk_depth;

/* Checks all of the files. */
REKNIT_MUST_USE reknit_status rk_stored_verify(const rk_stored_checkpoint *stored,
                                               rk_disk_depth depth, rk_error *error);
