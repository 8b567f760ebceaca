/* Reads checkpoint-dir into the journal on a thread of its own, so that a member whose disk is slow
 * or hung still follows the roster and its notices. Every function here is the data thread's. */
#pragma once

#include "config/settings.h"
#include "disk/disk.h"
#include "journal/journal.h"
#include "telemetry/events.h"

typedef struct rk_checkpoint_reader rk_checkpoint_reader;

typedef struct {
    const rk_settings *settings;
    const rk_disk *disk;
    const rk_view *view;
    rk_journal *journal;
    rk_recovery *recovery;
    rk_events *events;
    int wake_fd; /* an eventfd, which is signalled when rk_checkpoint_reader_drive has work */
} rk_checkpoint_reader_options;

/* A read that has been asked for. It must stay in its place until it is done or cancelled. */
typedef struct rk_read {
    rk_disk_image *image; /* these three are set by whoever reads a range of an image */
    uint64_t offset;
    rk_span span;

    bool done;
    reknit_status status;
    rk_error error;

    int64_t asked_at;
    struct rk_read *next;
} rk_read;

REKNIT_MUST_USE reknit_status rk_checkpoint_reader_start(
    const rk_checkpoint_reader_options *options, rk_checkpoint_reader **reader, rk_error *error);

/* Starts and ends reads, and reports one that is slow. Returns whether it did anything. */
bool rk_checkpoint_reader_drive(rk_checkpoint_reader *reader);

/* Shortens the timeout of a poll, so that the above is called in time. */
int64_t rk_checkpoint_reader_timeout(const rk_checkpoint_reader *reader, int64_t timeout_ms);

/* Fills the empty journal, and its recovery state, if the view's plan calls for that. Call it until
 * *done. Then *image is the caller's, or NULL if it has read none. */
REKNIT_MUST_USE reknit_status rk_checkpoint_reader_restore(rk_checkpoint_reader *reader, bool *done,
                                                           rk_image_layout *layout,
                                                           rk_disk_image **image, rk_error *error);

/* The plan is void. What was restored so far is the caller's to drop. */
void rk_checkpoint_reader_abandon(rk_checkpoint_reader *reader);

typedef struct {
    uint64_t step;  /* of its last checkpoint */
    uint64_t calls; /* after that */
} rk_finished_run;

/* The furthest whose last checkpoint this job has inherited, even if it then went on from an older
 * one; or {0}. Only a member that has restored knows. */
rk_finished_run rk_checkpoint_reader_finished_run(const rk_checkpoint_reader *reader);

void rk_checkpoint_reader_read_image(rk_checkpoint_reader *reader, rk_read *read);

/* The span may be released after this. Ignores a read that is not waiting. */
void rk_checkpoint_reader_cancel(rk_checkpoint_reader *reader, rk_read *read);

/* Fails the reads of it that are waiting. Ignores NULL. */
void rk_checkpoint_reader_close_image(rk_checkpoint_reader *reader, rk_disk_image *image);
