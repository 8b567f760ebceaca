/* From the journal to checkpoint-dir. */
#pragma once

#include "disk/disk.h"
#include "journal/journal.h"

/* One worker's part of a checkpoint that is to be saved. It copies nothing: it keeps the journal's
 * memory from being reused, so any thread may write it out while the journal moves on. */
typedef struct {
    rk_disk_contribution contribution;
    rk_write_guard guard;

    /* What the contribution points to. */
    rk_bytes local;
    rk_saved_common common;
    rk_saved_entry *setup;
    rk_saved_local *replicas;
    char environment[RK_ENVIRONMENT_SIZE];
    rk_span *held;
    size_t held_count;
} rk_snapshot;

/* Of the checkpoint that was just committed. The chief's has the common part. NULL if this worker
 * has nothing to write. `layout` and `source` are NULL if there is no state image; every
 * contributor must give the same layout. The source's `done` is called whatever becomes of it. */
rk_snapshot *rk_snapshot_take(rk_journal *journal, const rk_recovery *recovery,
                              const rk_roster *roster, bool is_chief, const rk_image_layout *layout,
                              const rk_image_source *source);

/* Those of the files that are here, of the committed checkpoint or the one at the journal's image.
 * It writes all of the state image, if it is given one. */
rk_snapshot *rk_snapshot_take_files(rk_journal *journal, const rk_recovery *recovery,
                                    const rk_roster *roster, const rk_rescue *files,
                                    const rk_image_layout *layout, const rk_image_source *source);

/* Gives the journal's memory back and ends the source, even during a write, which may then fail. */
void rk_snapshot_cancel(rk_snapshot *snapshot, rk_journal *journal);

/* When no write of it is under way. */
void rk_snapshot_release(rk_snapshot *snapshot, rk_journal *journal);
