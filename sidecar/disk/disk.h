/* Checkpoints on disk. Every pod of a job calls these on one shared directory, from any thread.
 * They block, and keep no state between calls.
 *
 * A checkpoint is a common file, a file for each slot that has a local part, a file for each share
 * of its state image, and a manifest. Writing the manifest commits it.
 * docs/internals/checkpoint-format.md describes the format. */
#pragma once

#include "base/slot_set.h"
#include "disk/write_guard.h"
#include "protocol/roster.h"

/* checkpoint-dir, as one job uses it. */
typedef struct {
    const char *directory;
    uint64_t job; /* its identity; never 0, which stands for the unknown job of format 1 */
} rk_disk;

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

typedef struct {
    uint32_t slot;
    rk_bytes bytes;
} rk_saved_local;

/* What one worker writes of a checkpoint. */
typedef struct {
    rk_saved_id id;
    rk_rollback rollback;          /* the job's last */
    const rk_saved_common *common; /* NULL for all but the chief */
    uint32_t slot;
    const rk_bytes *local;          /* NULL if it has no local part */
    const rk_saved_local *replicas; /* the parts that it writes for workers that are gone */
    size_t replica_count;
    rk_image_layout image;
    uint32_t share; /* of the image, which `shares` workers write between them */
    uint32_t shares;
} rk_disk_contribution;

/* Makes the directory if need be, and proves that it can be written. FAILED for a checkpoint's own
 * folder. */
REKNIT_MUST_USE reknit_status rk_disk_check(const char *directory, rk_error *error);

/* Reads the contribution's bytes and its image through `guard`, and ends the image's source before
 * the first fsync. The files are durable when this returns. A failure leaves no partial file. It
 * is SYSTEM if the disk refuses, and a later try has no reason to do better. */
REKNIT_MUST_USE reknit_status rk_disk_write(const rk_disk *disk,
                                            const rk_disk_contribution *contribution,
                                            rk_write_guard *guard, rk_error *error);

/* Every worker calls this after its write. If all files are there, it writes the manifest, and then
 * removes what is older than the last valid checkpoint before this one that is not void. */
REKNIT_MUST_USE reknit_status rk_disk_commit(const rk_disk *disk, const rk_saved_id *id,
                                             const rk_rollback *rollback, bool *committed,
                                             rk_error *error);

/* Finds the newest checkpoint, by generation and then position, whose every checksum holds, and
 * logs `checkpoint_damaged` for each newer one that it passes over. What `rollback` made void does
 * not count: a checkpoint of a generation before rollback->generation, beyond
 * rollback->to.position. Nor does one of another job, unless it is no newer than the inherited one.
 * Generation 0 voids nothing.
 *
 * Finding none is no failure, unless a manifest shows that there was one: that is FAILED, as is a
 * format from a later release, or a newer checkpoint of another job. Neither may pass for a fresh
 * start. */
REKNIT_MUST_USE reknit_status rk_disk_find_newest(const rk_disk *disk, const rk_rollback *rollback,
                                                  rk_disk_scan *scan, rk_error *error);

bool rk_disk_is_void(const rk_saved_id *id, const rk_rollback *rollback);

/* The same as rk_disk_find_newest, for a job that is yet to begin. If there is none, it commits one
 * that lacks only its manifest. Other folders of checkpoints are then FAILED, unless none has ever
 * been committed here. A start from zero is logged. */
REKNIT_MUST_USE reknit_status rk_disk_find_start(const rk_disk *disk, rk_disk_scan *scan,
                                                 rk_error *error);

/* Records that a run finished `calls` calls after this checkpoint. */
REKNIT_MUST_USE reknit_status rk_disk_write_finished(const char *directory, const rk_saved_id *id,
                                                     uint64_t calls, rk_error *error);
bool rk_disk_read_finished(const char *directory, const rk_saved_id *id, uint64_t *calls);

/* The number of workers of the job that made it. */
REKNIT_MUST_USE reknit_status rk_disk_read_workers(const char *directory, const rk_saved_id *id,
                                                   uint32_t *workers, rk_error *error);

/* Receives a checkpoint. Each function gives memory for `length` bytes, which is then filled. */
typedef struct {
    void *context;
    /* For each set-up entry in order. entry->result has only its length. NULL skips them. */
    reknit_status (*entry)(void *context, const rk_saved_entry *entry, uint8_t **place,
                           rk_error *error);
    /* Once, after the entries. */
    reknit_status (*shared)(void *context, const rk_slot_set *local_owners, uint64_t length,
                            uint8_t **place, rk_error *error);
    reknit_status (*local)(void *context, uint32_t slot, uint64_t length, uint8_t **place,
                           rk_error *error);
} rk_disk_reader;

/* Reads the common file, and the local parts of those `slots` that have one. */
REKNIT_MUST_USE reknit_status rk_disk_read(const char *directory, const rk_saved_id *id,
                                           const rk_slot_set *slots, const rk_disk_reader *reader,
                                           rk_error *error);

/* A checkpoint's state image, open for reading by one thread at a time. It keeps one block in
 * memory, so reading in order is fastest. Close it before two newer checkpoints are committed. */
typedef struct rk_disk_image rk_disk_image;

/* If the checkpoint has no image, the layout's length is 0 and *image is NULL. */
REKNIT_MUST_USE reknit_status rk_disk_image_open(const char *directory, const rk_saved_id *id,
                                                 rk_image_layout *layout, rk_disk_image **image,
                                                 rk_error *error);

/* Any range. No byte is delivered before its checksum has held. */
REKNIT_MUST_USE reknit_status rk_disk_image_read(rk_disk_image *image, uint64_t offset,
                                                 uint64_t length, uint8_t *place, rk_error *error);

/* Ignores NULL. */
void rk_disk_image_close(rk_disk_image *image);
