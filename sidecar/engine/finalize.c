#include "engine/finalize.h"

#include <inttypes.h>

static uint64_t calls_since_checkpoint(const rk_journal_state *held) {
    return held->done - rk_resume_position(held);
}

/* A run may have trained on after its last checkpoint, so the calls count as well as the step. */
static bool has_gone_further(const rk_dispatcher *dispatcher) {
    const rk_local_ranks *ranks = dispatcher->ranks;
    rk_finished_run run = rk_checkpoint_reader_finished_run(dispatcher->checkpoint_reader);
    uint64_t step = ranks->journal->committed.step;
    bool ends_earlier = ranks->view->roster.rollback.inherited.step < run.step && step < run.step;
    bool ends_alike = run.step > 0 && step == run.step &&
                      calls_since_checkpoint(&ranks->recovery->held) <= run.calls;
    return !ends_earlier && !ends_alike;
}

/* If it has saved that run's end again, the next job must find that finished too. Only the chief
 * can mark it so, and the others wait for it in finalize. */
static reknit_status fail_as_repeated(rk_dispatcher *dispatcher, bool *ready, rk_error *error) {
    const rk_local_ranks *ranks = dispatcher->ranks;
    const rk_journal_state *held = &ranks->recovery->held;
    if (held->checkpoint > 0 && !rk_round_is_chief(ranks->recovery)) {
        return REKNIT_OK;
    }
    *ready = false;
    if (!rk_checkpoint_writer_mark_finished(dispatcher->checkpoint_writer,
                                            calls_since_checkpoint(held))) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_FAILED,
                   "checkpoint-dir %s holds a finished run, so this job resumed at step %" PRIu64
                   " and trained nothing new. To start afresh, use an empty directory; to train "
                   "on, ask for more steps",
                   ranks->settings->checkpoint_dir, ranks->view->roster.rollback.inherited.step);
}

reknit_status rk_finalize_save(rk_dispatcher *dispatcher, const rk_request *next, bool *ready,
                               rk_error *error) {
    rk_local_ranks *ranks = dispatcher->ranks;
    const rk_recovery *recovery = ranks->recovery;
    rk_checkpoint_writer *writer = dispatcher->checkpoint_writer;
    bool is_finalize = next->signature.kind == RK_CALL_FINALIZE;
    bool is_last_full = next->last_boundary && !rk_signature_is_boundary(&next->signature);
    *ready = true;
    if (!ranks->view->roster.policy.has_checkpoint_dir || !(is_finalize || is_last_full)) {
        return REKNIT_OK;
    }
    bool is_new = is_last_full || has_gone_further(dispatcher);
    /* A boundary is no checkpoint without the trainers' tensors, which have changed since. The
     * trainer says which is its last, and that one has been saved. */
    if (is_new && recovery->held.checkpoint > 0 && !recovery->held.boundary &&
        !rk_checkpoint_writer_has_newest(writer)) {
        rk_snapshot *snapshot = rk_snapshot_take(ranks->journal, recovery, &ranks->view->roster,
                                                 rk_round_is_chief(recovery), NULL, NULL);
        if (snapshot) {
            rk_checkpoint_writer_submit(writer, snapshot);
        }
    }
    *ready = rk_checkpoint_writer_flush(writer) && recovery->status.failure == REKNIT_OK;
    return *ready && !is_new ? fail_as_repeated(dispatcher, ready, error) : REKNIT_OK;
}

bool rk_finalize_mark(rk_dispatcher *dispatcher) {
    const rk_recovery *recovery = dispatcher->ranks->recovery;
    return !(recovery->status.finalized || recovery->job_finished) ||
           rk_checkpoint_writer_mark_finished(dispatcher->checkpoint_writer,
                                              calls_since_checkpoint(&recovery->held));
}
