#include "engine/finalize.h"

#include <inttypes.h>

static uint64_t calls_since_checkpoint(const rk_journal_state *held) {
    return held->done - rk_resume_position(held);
}

/* A run may have trained on after its last checkpoint, so the calls count as well as the step. */
static reknit_status check_progress(const rk_dispatcher *dispatcher, rk_error *error) {
    const rk_local_ranks *ranks = dispatcher->ranks;
    const rk_saved_id *inherited = &ranks->view->roster.rollback.inherited;
    const char *directory = ranks->settings->checkpoint_dir;
    uint64_t calls;
    if (inherited->step == 0 || ranks->journal->committed.step != inherited->step ||
        !rk_checkpoint_reader_found_finished(dispatcher->checkpoint_reader, &calls) ||
        calls_since_checkpoint(&ranks->recovery->held) > calls) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_FAILED,
                   "checkpoint-dir %s holds a finished run, so this job resumed at step %" PRIu64
                   " and trained nothing new. To start afresh, use an empty directory; to train "
                   "on, ask for more steps",
                   directory, inherited->step);
}

reknit_status rk_finalize_save(rk_dispatcher *dispatcher, bool *ready, rk_error *error) {
    rk_local_ranks *ranks = dispatcher->ranks;
    const rk_recovery *recovery = ranks->recovery;
    rk_checkpoint_writer *writer = dispatcher->checkpoint_writer;
    *ready = true;
    if (!ranks->view->roster.policy.has_checkpoint_dir) {
        return REKNIT_OK;
    }
    RK_TRY(check_progress(dispatcher, error));
    /* A boundary is no checkpoint without the trainers' tensors, which have changed since. The
     * trainer says which is its last, and that one has been saved. */
    if (recovery->held.checkpoint > 0 && !recovery->held.boundary &&
        !rk_checkpoint_writer_has_newest(writer)) {
        rk_snapshot *snapshot = rk_snapshot_take(ranks->journal, recovery, &ranks->view->roster,
                                                 rk_round_is_chief(recovery), NULL, NULL);
        if (snapshot) {
            rk_checkpoint_writer_submit(writer, snapshot);
        }
    }
    *ready = rk_checkpoint_writer_flush(writer) && recovery->status.failure == REKNIT_OK;
    return REKNIT_OK;
}

bool rk_finalize_mark(rk_dispatcher *dispatcher) {
    const rk_recovery *recovery = dispatcher->ranks->recovery;
    return !(recovery->status.finalized || recovery->job_finished) ||
           rk_checkpoint_writer_mark_finished(dispatcher->checkpoint_writer,
                                              calls_since_checkpoint(&recovery->held));
}
