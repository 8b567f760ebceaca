/* Between the journal and checkpoint-dir. */
#pragma once

#include "disk/disk.h"
#include "journal/journal.h"

/* One member's share of a checkpoint that is to be saved. It copies nothing: it keeps the journal's
 * memory from being reused, so any thread may write it out while the journal moves on. */
typedef struct {
    rk_saved_id id;
    uint32_t slot;
    rk_bytes local;
    bool has_common;
    rk_saved_common common;
    rk_saved_entry *setup;
    char environment[RK_ENVIRONMENT_SIZE];
    rk_span *held;
    size_t held_count;
} rk_snapshot;

/* Of the checkpoint that was just committed. The chief's has the common part. NULL if this member
 * has nothing to write. */
rk_snapshot *rk_snapshot_take(rk_journal *journal, const rk_recovery *recovery,
                              const rk_roster *roster, bool is_chief);
void rk_snapshot_release(rk_snapshot *snapshot, rk_journal *journal);

REKNIT_MUST_USE reknit_status rk_snapshot_write(const rk_snapshot *snapshot, const char *directory,
                                                rk_error *error);

/* Fills an empty journal, and its ledger, from the checkpoint that the roster's rollback names. */
REKNIT_MUST_USE reknit_status rk_snapshot_restore(rk_journal *journal, rk_recovery *recovery,
                                                  const char *directory, const rk_roster *roster,
                                                  const rk_plan *plan, rk_error *error);
