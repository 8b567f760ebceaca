/* Writes checkpoints to checkpoint-dir on a thread of its own, so that a slow or full disk does not
 * stop training. Every function here is the data thread's. */
#pragma once

#include "config/settings.h"
#include "daemon/herald.h"
#include "journal/snapshot.h"

typedef struct rk_scribe rk_scribe;

/* It rings `bell`, an eventfd, after each write. */
REKNIT_MUST_USE reknit_status rk_scribe_start(const rk_settings *settings, rk_journal *journal,
                                              rk_herald *herald, int bell, rk_scribe **scribe,
                                              rk_error *error);

/* Takes the snapshot over. It replaces one whose write has not begun. */
void rk_scribe_submit(rk_scribe *scribe, rk_snapshot *snapshot);

/* Tells the ledger what is written, and gives the journal its memory back. Returns whether nothing
 * is left to do. */
bool rk_scribe_collect(rk_scribe *scribe);

/* Nothing is being written, and checkpoint-every has passed. */
bool rk_scribe_due(rk_scribe *scribe);

/* Stops waiting for the other members' parts. */
void rk_scribe_hurry(rk_scribe *scribe);
