/* Writes checkpoints to checkpoint-dir on a thread of its own, so that a slow or full disk does not
 * stop training. Every function here is the data thread's. */
#pragma once

#include "config/settings.h"
#include "disk/snapshot.h"
#include "telemetry/events.h"

typedef struct rk_checkpoint_writer rk_checkpoint_writer;

/* It rings `bell`, an eventfd, after each write. */
REKNIT_MUST_USE reknit_status rk_checkpoint_writer_start(const rk_settings *settings,
                                                         rk_journal *journal, rk_recovery *recovery,
                                                         rk_events *events, int bell,
                                                         rk_checkpoint_writer **checkpoint_writer,
                                                         rk_error *error);

/* Takes the snapshot over. It replaces one whose write has not begun. */
void rk_checkpoint_writer_submit(rk_checkpoint_writer *checkpoint_writer, rk_snapshot *snapshot);

/* Tells the ledger what is written, and gives the journal its memory back. Returns whether nothing
 * is left to do. */
bool rk_checkpoint_writer_collect(rk_checkpoint_writer *checkpoint_writer);

/* Nothing is being written, and checkpoint-every has passed. */
bool rk_checkpoint_writer_due(rk_checkpoint_writer *checkpoint_writer);

/* Stops waiting for the other members' parts. */
void rk_checkpoint_writer_hurry(rk_checkpoint_writer *checkpoint_writer);
