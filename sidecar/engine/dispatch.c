/* Takes each trainer's next call to where it is run, or to the journal that has its result. */
#include "base/clock.h"
#include "engine/engine.h"

void rk_dispatch_poll_queues(rk_engine *engine) {
    rk_journal *journal = &engine->journal;
    journal->needed_from = journal->wanted_from = RK_NO_POSITION;
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        rk_session *session = engine->trainers[local].session;
        const rk_cursor *cursor = &engine->recovery.cursors[local];
        /* Until it has loaded, a trainer may have all of them still to replay. */
        journal->wanted_from = RK_MIN(journal->wanted_from, cursor->loaded ? cursor->position : 0);
        if (session) {
            rk_session_poll(session, journal);
            uint64_t in_use = rk_session_oldest_in_use(session);
            journal->needed_from = RK_MIN(journal->needed_from, in_use);
        }
    }
}

static uint8_t vote(rk_engine *engine, rk_call_kind kind, int64_t now) {
    uint8_t flags = rk_recovery_vote(&engine->recovery, kind);
    if (kind == RK_CALL_CHECKPOINT) {
        bool save = engine->view.roster.policy.has_checkpoint_dir && rk_engine_is_chief(engine) &&
                    rk_checkpoint_writer_due(engine->checkpoint_writer);
        return save ? flags | RK_FLAG_SAVE : flags;
    }
    bool due = engine->recovery.held.setup_ended &&
               (now >= engine->checkpoint_due_at || rk_journal_half_full(&engine->journal));
    return due ? flags | RK_FLAG_CHECKPOINT_DUE : flags;
}

static void add_difference(rk_message_count *balance, rk_message_count plus,
                           rk_message_count minus) {
    balance->count += plus.count - minus.count;
    balance->hash += plus.hash - minus.hash;
}

/* What a set-up has led to is in the first checkpoint, and from then on does not count. */
static rk_message_count balance_of_messages(const rk_engine *engine) {
    bool with_setup = engine->recovery.held.checkpoint == 0;
    const rk_message_count none = {0};
    rk_message_count balance = engine->journal.message_log.sent;
    add_difference(&balance, with_setup ? engine->journal.setup_message_log.sent : none, none);
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        const rk_message_call *message_call = &engine->trainers[local].message_call;
        add_difference(&balance, none, message_call->received);
        add_difference(&balance, none, with_setup ? message_call->received_in_setup : none);
    }
    return balance;
}

/* Every process of this worker has come to the journal's end. */
static reknit_status run(rk_engine *engine, bool *moved, rk_error *error) {
    rk_session *first = engine->trainers[0].session;
    const rk_signature *signature = &first->request.signature;
    rk_local_input parts[RK_MAX_PROCESSES];
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        rk_session *session = engine->trainers[local].session;
        RK_TRY(rk_signatures_compare(signature, first->rank, &session->request.signature,
                                     session->rank, engine->recovery.held.done, error));
        parts[local] = (rk_local_input){&session->request, session->input,
                                        rk_session_stable_input_fd(session)};
    }
    engine->call_began_us = rk_now_us();
    uint8_t flags = vote(engine, signature->kind, engine->call_began_us / 1000);
    bool ordinary = false;
    RK_TRY(rk_coordinator_offer(&engine->coordinator, flags, &ordinary, error));
    *moved |= ordinary || rk_engine_is_in_call(engine);
    if (!ordinary) {
        return REKNIT_OK;
    }
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        engine->trainers[local].session->ran_live = true;
    }
    engine->caller = engine->recovery.processes == 1 ? first : NULL;
    return rk_world_call_start(&engine->call, parts, flags, balance_of_messages(engine), error);
}

bool rk_dispatch_carries_messages(const rk_engine *engine) {
    const rk_recovery *recovery = &engine->recovery;
    return recovery->mode == RK_LIVE && !recovery->held.diverged &&
           recovery->status.failure == REKNIT_OK && !rk_roster_ended(&engine->view.roster);
}

static reknit_status advance_message_call(rk_engine *engine, rk_local_rank *trainer, bool *moved,
                                          rk_error *error) {
    rk_session *session = trainer->session;
    if (engine->recovery.job_finished) {
        return REKNIT_FINISHED;
    }
    if (!rk_dispatch_carries_messages(engine)) {
        return REKNIT_OK;
    }
    bool done;
    RK_TRY(rk_message_call_advance(&trainer->message_call, session, &session->reply.result, &done,
                                   error));
    if (done) {
        rk_reply_to_message_call(engine, trainer);
        *moved = true;
    }
    return REKNIT_OK;
}

static reknit_status route(rk_engine *engine, rk_local_rank *trainer, bool *moved,
                           uint32_t *runnable, rk_error *error) {
    rk_session *session = trainer->session;
    const rk_signature *signature = &session->request.signature;
    uint64_t position =
        rk_session_cursor(session, &engine->journal)->loaded
            ? RK_NO_POSITION
            : rk_journal_find_setup(&engine->journal, signature, session->next_unkeyed);
    rk_route way = rk_recovery_route(&engine->recovery, session->local, signature->kind, &position);
    *runnable += way == RK_ROUTE_RUN;
    if (way == RK_ROUTE_RUN || way == RK_ROUTE_WAIT) {
        return REKNIT_OK;
    }
    *moved = true;
    return rk_reply_from_journal(engine, trainer, way, position, error);
}

static reknit_status dispatch_next_call(rk_engine *engine, rk_local_rank *trainer, bool *moved,
                                        uint32_t *runnable, rk_error *error) {
    rk_session *session = trainer->session;
    const rk_recovery *recovery = &engine->recovery;
    RK_TRY(rk_session_fetch(session, &engine->journal, error));
    if (rk_dispatch_carries_messages(engine)) {
        RK_TRY(rk_message_call_send_ahead(&trainer->message_call, session, moved, error));
        RK_TRY(rk_relays_drive(&trainer->relays, session, moved, error));
    }
    /* A failed job's trainer waits until the roster says so, for all to learn the same reason. */
    if (!session->has_request ||
        (recovery->status.failure != REKNIT_OK && !recovery->job_finished)) {
        return REKNIT_OK;
    }
    rk_reply_log_replay_done(engine, session);
    if (rk_request_is_worlds(&session->request) && !session->past_barrier) {
        return route(engine, trainer, moved, runnable, error);
    }
    return advance_message_call(engine, trainer, moved, error);
}

static void stop(rk_engine *engine, rk_local_rank *trainer, reknit_status status, rk_error *error) {
    if (engine->recovery.job_finished) {
        rk_disconnect_trainer(engine, trainer, REKNIT_FINISHED, "the job has finished");
    } else if (status == REKNIT_INVALID) {
        rk_error_prefix(error, "the trainer has damaged its shared memory");
        rk_lifecycle_on_death(engine, trainer);
        rk_disconnect_trainer(engine, trainer, REKNIT_RESTART, error->text);
    } else {
        rk_engine_fail(engine, status, error);
    }
}

bool rk_dispatch(rk_engine *engine) {
    bool moved = false;
    uint32_t runnable = 0;
    rk_error error;
    rk_dispatch_poll_queues(engine);
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        rk_local_rank *trainer = &engine->trainers[local];
        reknit_status status = trainer->session
                                   ? dispatch_next_call(engine, trainer, &moved, &runnable, &error)
                                   : REKNIT_OK;
        if (status != REKNIT_OK) {
            stop(engine, trainer, status, &error);
            return true;
        }
    }
    reknit_status status = rk_dispatch_carries_messages(engine)
                               ? rk_coordinator_drive_groups(&engine->coordinator, &moved, &error)
                               : REKNIT_OK;
    if (status == REKNIT_OK && runnable == engine->recovery.processes &&
        !rk_engine_is_in_call(engine)) {
        status = run(engine, &moved, &error);
    }
    if (status != REKNIT_OK) {
        rk_engine_fail(engine, status, &error);
    }
    return moved || status != REKNIT_OK;
}
