/* Checkpoints in checkpoint-dir, which all of a job's pods share. Every function blocks, and may
 * run in any thread, in many pods at once.
 *
 * A checkpoint is one common file, a file for each slot that has a local part, and a manifest. The
 * manifest comes last, and makes them valid. */
#pragma once

#include "base/slot_set.h"
#include "protocol/roster.h"

typedef struct {
    const uint8_t *bytes;
    uint64_t length;
} rk_bytes;

typedef struct {
    rk_signature signature;
    rk_slot_set contributors;
    rk_bytes result;
} rk_saved_entry;

/* What is not any one slot's. */
typedef struct {
    uint32_t workers;
    const char *environment;
    rk_slot_set local_owners;
    rk_bytes shared;
    const rk_saved_entry *setup;
    size_t setup_count;
} rk_saved_common;

/* Makes the directory if need be, and proves that it can be written. */
REKNIT_MUST_USE reknit_status rk_disk_check(const char *directory, rk_error *error);

/* One pod leaves a mark, and the others look for it: a directory that is not shared fails now, and
 * not when it is needed. Older marks are removed. */
REKNIT_MUST_USE reknit_status rk_disk_leave_mark(const char *directory, uint64_t mark,
                                                 rk_error *error);
REKNIT_MUST_USE reknit_status rk_disk_find_mark(const char *directory, uint64_t mark,
                                                rk_error *error);

/* Each file is durable when these return. A failure, as on a full disk, leaves no partial file. */
REKNIT_MUST_USE reknit_status rk_disk_write_common(const char *directory, const rk_saved_id *id,
                                                   const rk_saved_common *common, rk_error *error);
REKNIT_MUST_USE reknit_status rk_disk_write_local(const char *directory, const rk_saved_id *id,
                                                  uint32_t slot, rk_bytes local, rk_error *error);

/* Every writer calls this after its write. If all files are there, it writes the manifest, and then
 * removes what is older, complete or not, but for the one valid checkpoint before this. */
REKNIT_MUST_USE reknit_status rk_disk_commit(const char *directory, const rk_saved_id *id,
                                             bool *sealed, rk_error *error);

/* Finds the newest checkpoint, by generation and then position, whose every checksum holds, and
 * logs `checkpoint_damaged` for each newer one that it passes over. What `rollback` made void does
 * not count: a checkpoint of a generation before rollback->generation, beyond
 * rollback->to.position. Generation 0 voids nothing.
 *
 * Finding none is no failure, unless a manifest shows that there was one: that is FAILED, as is a
 * format from a later release. Neither may pass for a fresh start. */
REKNIT_MUST_USE reknit_status rk_disk_find_newest(const char *directory,
                                                  const rk_rollback *rollback, rk_disk_scan *scan,
                                                  rk_error *error);

/* Receives a checkpoint. Each function gives memory for `length` bytes, which is then filled. */
typedef struct {
    void *context;
    /* For each set-up entry in order. entry->result has only its length. */
    reknit_status (*entry)(void *context, const rk_saved_entry *entry, uint8_t **place,
                           rk_error *error);
    /* Once, after the entries. */
    reknit_status (*shared)(void *context, const rk_slot_set *local_owners, uint64_t length,
                            uint8_t **place, rk_error *error);
    reknit_status (*local)(void *context, uint32_t slot, uint64_t length, uint8_t **place,
                           rk_error *error);
} rk_disk_reader;

/* Reads the common file, and the local parts of those `slots` that have one. It checks checksums.
 */
REKNIT_MUST_USE reknit_status rk_disk_read(const char *directory, const rk_saved_id *id,
                                           const rk_slot_set *slots, const rk_disk_reader *reader,
                                           rk_error *error);
