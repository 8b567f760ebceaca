#include "engine/reply.h"

#include <inttypes.h>

#include "base/clock.h"
#include "live/sizing.h"
#include "messages/rounds.h"

/* A set-up call's input may differ on purpose, as random initial weights do. */
static reknit_status verify_input(const rk_local_ranks *ranks, const rk_session *session,
                                  const rk_entry *entry, uint64_t position, rk_error *error) {
    const rk_recovery *recovery = ranks->recovery;
    const rk_slot_set *contributors = &session->reply.ranks;
    if (!(entry->flags & RK_ENTRY_HASHED) || session->ran_live ||
        !rk_slot_set_has(contributors, (uint32_t)recovery->slot)) {
        return REKNIT_OK;
    }
    if (rk_local_input_hash(&session->request, session->input, contributors, session->rank,
                            recovery->processes) ==
        rk_entry_input_hash(entry, ranks->journal->arena.base, recovery, session->rank)) {
        return REKNIT_OK;
    }
    rk_error_set(error,
                 "rank %" PRIu32
                 " does not repeat itself after a restart: its input to call %" PRIu64
                 ", %s, differs from the original's",
                 session->rank, position, rk_signature_describe(&entry->signature).text);
    if (session->cursor->loaded) {
        return REKNIT_RESTART;
    }
    rk_log(RK_WARN, "replay_differs",
           RK_FIELDS(RK_NUMBER("slot", recovery->slot), RK_NUMBER("call", position)),
           "In set-up, %s. It gets the original result.", error->text);
    return REKNIT_OK;
}

static void supply_dropped_result(const rk_local_ranks *ranks, rk_session *session) {
    if (session->cursor->loaded) {
        session->reply.result = rk_borrower_take_result(&ranks->live->borrowers[session->local]);
        rk_session_pin(session, session->reply.result);
    } else {
        session->reply.dropped = session->missed_setup_result = true;
    }
}

/* The journal has no bytes of a resident result. A replay borrows it, unless the job has made no
 * boundary yet: the trainer then reads its state from an earlier job's, and nobody lends. */
static reknit_status check_resident(const rk_local_ranks *ranks, const rk_session *session,
                                    rk_error *error) {
    if (session->request.resident && session->catching_up && !ranks->recovery->held.boundary) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay the first step after the job has resumed, "
                       "whose results stayed on the GPUs",
                       session->rank);
    }
    return REKNIT_OK;
}

static reknit_status read_entry(const rk_local_ranks *ranks, rk_session *session, uint64_t position,
                                rk_error *error) {
    const rk_signature *wanted = &session->request.signature;
    const rk_entry *entry = rk_journal_entry(ranks->journal, position);
    RK_ASSERT(entry);
    if (!rk_signature_equal(wanted, &entry->signature)) {
        return RK_FAIL(error, session->cursor->loaded ? REKNIT_RESTART : REKNIT_MISMATCH,
                       "rank %" PRIu32
                       " does not repeat itself after a restart: it called %s where "
                       "call %" PRIu64 " was %s",
                       session->rank, rk_signature_describe(wanted).text, position,
                       rk_signature_describe(&entry->signature).text);
    }
    RK_TRY(check_resident(ranks, session, error));
    if (wanted->key == 0) {
        session->next_unkeyed = position + 1;
    }
    session->reply.result = rk_entry_result(entry, ranks->recovery);
    session->reply.ranks =
        rk_entry_contributors(entry, ranks->journal->arena.base, ranks->recovery);
    session->reply.checkpoint_due = entry->flags & RK_FLAG_CHECKPOINT_DUE;
    session->reply.position = position;
    if (entry->flags & RK_ENTRY_DROPPED) {
        supply_dropped_result(ranks, session);
    }
    return verify_input(ranks, session, entry, position, error);
}

static reknit_status load(rk_local_ranks *ranks, rk_call_timing *timing, rk_local_rank *trainer,
                          rk_error *error) {
    const rk_checkpoint *checkpoint = &ranks->journal->committed;
    rk_reply *reply = &trainer->session->reply;
    uint32_t workers = ranks->view->roster.slot_count;
    if (checkpoint->inherited.workers > 0 && checkpoint->inherited.workers != workers &&
        !trainer->session->request.any_size) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "checkpoint-dir holds a checkpoint of a job of %" PRIu32
                       " workers, and this job has %" PRIu32
                       ", which its trainer cannot resume on. To start afresh, use an empty "
                       "directory",
                       checkpoint->inherited.workers, workers);
    }
    reply->inherited = checkpoint->inherited;
    trainer->session->replay_end =
        trainer->session->completed + 1 +
        rk_message_log_progress(&ranks->journal->message_log, trainer->session->rank);
    reply->step = checkpoint->step;
    reply->result = rk_checkpoint_shared(checkpoint);
    reply->local = rk_local_checkpoint_part(ranks->journal, ranks->recovery, trainer->local);
    reply->spare = rk_sizing_spare(&ranks->live->context);
    rk_borrower_begin(&ranks->live->borrowers[trainer->local], reply);
    rk_checkpoint_timer_start(&timing->checkpoint, ranks->recovery, rk_now_ms());
    return rk_relays_begin_segment(&trainer->relays, error);
}

static void restart_timer(rk_call_timing *timing, const rk_request *checkpoint) {
    int64_t now = rk_now_ms();
    int64_t began_at = timing->call_began_us / 1000;
    if (rk_signature_is_boundary(&checkpoint->signature)) {
        rk_checkpoint_timer_pass_boundary(&timing->checkpoint, checkpoint->lent.image, now);
    } else {
        int64_t cost = timing->pause->paused_at < began_at ? now - began_at : 0;
        rk_checkpoint_timer_pass(&timing->checkpoint, cost, now);
    }
}

static reknit_status pass(const rk_local_ranks *ranks, rk_call_timing *timing,
                          rk_local_rank *trainer, rk_error *error) {
    if (trainer->session->request.signature.kind == RK_CALL_FINALIZE) {
        trainer->state = RK_TRAINER_FINALIZED;
        return REKNIT_OK;
    }
    restart_timer(timing, &trainer->session->request);
    trainer->session->reply.spare = rk_sizing_spare(&ranks->live->context);
    trainer->session->replay_end = 0;
    trainer->message_call.received = (rk_message_count){0};
    return rk_relays_begin_segment(&trainer->relays, error);
}

void rk_reply_log_replay_done(const rk_local_ranks *ranks, rk_session *session) {
    if (session->catching_up && !rk_session_replays(session, ranks->recovery, session->completed)) {
        session->catching_up = false;
        rk_log(RK_INFO, "replay_done",
               RK_FIELDS(RK_NUMBER("slot", ranks->recovery->slot), RK_NUMBER("rank", session->rank),
                         RK_NUMBER("calls", session->completed),
                         RK_NUMBER("step", ranks->journal->committed.step),
                         RK_NUMBER("replay_ms", rk_now_ms() - session->started_at_ms)),
               "Rank %" PRIu32 " has caught up, with %" PRIu64 " calls answered from the journal.",
               session->rank, session->completed);
    }
}

static void trace(const rk_session *session, uint64_t position, bool live) {
    rk_signature_text signature = rk_signature_describe(&session->request.signature);
    const char *mode = live ? "live" : "replayed";
    rk_log(RK_INFO, "call",
           RK_FIELDS(RK_NUMBER("rank", session->rank), RK_NUMBER("position", position),
                     RK_TEXT("signature", signature.text), RK_TEXT("site", session->request.site),
                     RK_TEXT("mode", mode)),
           "Rank %" PRIu32 " made call %" PRIu64 ", %s.", session->rank, position, mode);
}

/* `position` is that of the entry that the trainer is to read, if any. */
static void finish(const rk_local_ranks *ranks, rk_session *session, uint64_t position) {
    session->reply.replaying = rk_session_replays(session, ranks->recovery, session->completed + 1);
    rk_session_answer(session, position);
    rk_reply_log_replay_done(ranks, session);
}

static reknit_status read_route(rk_local_ranks *ranks, rk_call_timing *timing,
                                rk_local_rank *trainer, rk_route route, uint64_t position,
                                rk_error *error) {
    rk_session *session = trainer->session;
    session->reply.ranks = ranks->recovery->held.active;
    switch (route) {
    case RK_ROUTE_SERVE:
        return read_entry(ranks, session, position, error);
    case RK_ROUTE_LOAD:
        return load(ranks, timing, trainer, error);
    case RK_ROUTE_PASS:
        return pass(ranks, timing, trainer, error);
    case RK_ROUTE_UNKNOWN:
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "rank %" PRIu32
                       " does not repeat itself after a restart: it called %s where "
                       "the job's set-up had ended with load_checkpoint()",
                       session->rank, rk_signature_describe(&session->request.signature).text);
    case RK_ROUTE_EVICTED:
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay: the results" RK_WAS_EVICTED, session->rank);
    default:
        return REKNIT_FINISHED;
    }
}

static reknit_status take_own_block(rk_journal *journal, rk_session *session, rk_error *error) {
    rk_span *result = &session->reply.result;
    uint64_t length = result->length / session->world_size;
    rk_span block = {result->offset + session->rank * length, length};
    return rk_message_call_pin_row(journal, session, block, result, error);
}

reknit_status rk_reply_from_journal(rk_local_ranks *ranks, rk_call_timing *timing,
                                    rk_local_rank *trainer, rk_route route, uint64_t position,
                                    rk_error *error) {
    const rk_journal_state *held = &ranks->recovery->held;
    rk_session *session = trainer->session;
    reknit_status status = read_route(ranks, timing, trainer, route, position, error);
    if (status == REKNIT_MISMATCH && !session->cursor->loaded &&
        session->request.signature.kind != RK_CALL_CHECKPOINT &&
        rk_recovery_setup_differs(ranks->recovery, error->text)) {
        return REKNIT_RESTART;
    }
    RK_TRY(status);
    timing->checkpoint.was_due |= session->reply.checkpoint_due && session->ran_live;
    /* An understudy cannot tell whether there is a checkpoint, so this waits for its history. */
    if (session->missed_setup_result && held->has_history && held->checkpoint == 0 &&
        ranks->view->roster.rollback.inherited.position == 0) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "rank %" PRIu32 " restarted before the first checkpoint, and the results of "
                       "its set-up did not fit in memory. Raise the memory setting, or seed the "
                       "model alike on all ranks",
                       session->rank);
    }
    if (ranks->settings->trace) {
        uint64_t own = route == RK_ROUTE_LOAD ? held->setup_count - 1 : position;
        trace(session, own == RK_NO_POSITION ? held->done : own, session->ran_live);
    }
    /* An addressed call's entry is a barrier, unless it is a reduce-scatter that NCCL has run. */
    bool is_addressed = rk_call_is_addressed(session->request.signature.kind);
    if (is_addressed && session->reply.result.length == 0) {
        session->past_barrier = true;
        return REKNIT_OK;
    }
    bool is_result =
        route == RK_ROUTE_SERVE && (session->cursor->loaded || session->request.lent_result);
    uint64_t result = is_result ? position : RK_NO_POSITION;
    ranks->journal->needed_from = RK_MIN(ranks->journal->needed_from, result);
    if (is_result) {
        ranks->journal->needed_until = RK_MAX(ranks->journal->needed_until, result + 1);
    }
    RK_TRY(is_addressed ? take_own_block(ranks->journal, session, error) : REKNIT_OK);
    finish(ranks, session, result);
    return REKNIT_OK;
}

void rk_reply_to_message_call(const rk_local_ranks *ranks, rk_local_rank *trainer) {
    rk_session *session = trainer->session;
    if (ranks->settings->trace && !session->past_barrier) {
        trace(session, session->cursor->position,
              !rk_session_replays(session, ranks->recovery, session->completed));
    }
    if (session->cursor->loaded) {
        rk_message_log_note_progress(&ranks->journal->message_log, session->rank,
                                     rk_session_calls_with(session, session->completed));
    }
    session->reply.ranks = ranks->recovery->contributors;
    finish(ranks, session, RK_NO_POSITION);
}
