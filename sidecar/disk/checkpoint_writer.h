/* Writes checkpoints to checkpoint-dir on a thread of its own, so that a slow, full or hung disk
 * does not stop training. Every function here is the data thread's. */
#pragma once

#include "config/settings.h"
#include "disk/snapshot.h"
#include "telemetry/events.h"

typedef struct rk_checkpoint_writer rk_checkpoint_writer;

/* It signals `wake_fd`, an eventfd, after each write. */
REKNIT_MUST_USE reknit_status rk_checkpoint_writer_start(const rk_settings *settings,
                                                         const rk_disk *disk, rk_journal *journal,
                                                         rk_recovery *recovery, rk_events *events,
                                                         int wake_fd, rk_checkpoint_writer **writer,
                                                         rk_error *error);

/* Takes the snapshot over. It replaces one whose write has not begun. */
void rk_checkpoint_writer_submit(rk_checkpoint_writer *writer, rk_snapshot *snapshot);

/* Tells the recovery state what is written, and gives the journal its memory back. It reports a
 * write that is slow, and cancels one that holds training up on a hung disk. Returns whether
 * nothing is left to do. */
bool rk_checkpoint_writer_collect(rk_checkpoint_writer *writer);

/* Shortens the timeout of a poll, so that the above is called in time. */
int64_t rk_checkpoint_writer_timeout(const rk_checkpoint_writer *writer, int64_t timeout_ms);

/* Nothing is being written, and checkpoint-every has passed. */
bool rk_checkpoint_writer_due(rk_checkpoint_writer *writer);

/* Stops waiting for the other workers' files. */
void rk_checkpoint_writer_hurry(rk_checkpoint_writer *writer);

/* Whether the newest checkpoint has been submitted in this epoch. All workers agree on that. */
bool rk_checkpoint_writer_has_newest(const rk_checkpoint_writer *writer);

/* For the job's end. Returns whether nothing is left to write, or the disk has been given up. */
bool rk_checkpoint_writer_flush(rk_checkpoint_writer *writer);

/* Has the worker that wrote the newest checkpoint's common file record that the run finished
 * `calls` calls after it. Call it until it returns true. */
bool rk_checkpoint_writer_mark_finished(rk_checkpoint_writer *writer, uint64_t calls);

/* An image's bytes come from the data thread, so that thread calls `serve` while it waits for a
 * write. If that returns false, the write cannot end during the wait. */
void rk_checkpoint_writer_serve_with(rk_checkpoint_writer *writer, bool (*serve)(void *context),
                                     void *context);
