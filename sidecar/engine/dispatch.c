#include "engine/dispatch.h"

#include "base/clock.h"
#include "engine/finalize.h"
#include "engine/trainer_lifecycle.h"

static uint8_t flags_for(rk_dispatcher *dispatcher, const rk_request *request, int64_t now) {
    rk_local_ranks *ranks = dispatcher->ranks;
    const rk_roster *roster = &ranks->view->roster;
    bool has_live_state = ranks->recovery->held.boundary;
    rk_round_requests requests = {0};
    if (rk_signature_is_boundary(&request->signature)) {
        ranks->live->sizes = request->lent;
        requests.image = rk_images_due(&ranks->live->images, &request->lent);
        requests.is_uncompared =
            has_live_state && !dispatcher->timing.checkpoint.was_due && !request->last_boundary;
        requests.has_partial_regions = request->lent.partial > 0;
    }
    if (request->signature.kind == RK_CALL_CHECKPOINT || has_live_state) {
        requests.save =
            rk_checkpoint_writer_due(dispatcher->checkpoint_writer) || request->last_boundary;
    }
    if (request->signature.kind != RK_CALL_CHECKPOINT) {
        requests.checkpoint = rk_checkpoint_timer_is_due(&dispatcher->timing.checkpoint, now) ||
                              rk_journal_half_full(ranks->journal);
    }
    return rk_round_flags(ranks->recovery, roster, &request->signature, requests) |
           (request->lent_result ? RK_FLAG_LENT_RESULT : 0);
}

static void add_difference(rk_message_count *balance, rk_message_count plus,
                           rk_message_count minus) {
    balance->count += plus.count - minus.count;
    balance->hash += plus.hash - minus.hash;
}

/* What a set-up has led to is in the first checkpoint, and from then on does not count. */
static rk_message_count balance_of_messages(const rk_local_ranks *ranks) {
    bool with_setup = ranks->journal->committed.common.length == 0;
    const rk_message_count none = {0};
    rk_message_count balance = ranks->journal->message_log.sent;
    add_difference(&balance, with_setup ? ranks->journal->setup_message_log.sent : none, none);
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        const rk_message_call *message_call = &ranks->all[local].message_call;
        add_difference(&balance, none, message_call->received);
        add_difference(&balance, none, with_setup ? message_call->received_in_setup : none);
    }
    return balance;
}

/* Every process of this worker has come to the journal's end. */
static reknit_status run(rk_dispatcher *dispatcher, bool *moved, rk_error *error) {
    rk_local_ranks *ranks = dispatcher->ranks;
    rk_session *first = ranks->all[0].session;
    RK_ASSERT(first);
    rk_session *sessions[RK_MAX_PROCESSES];
    const rk_signature *calls[RK_MAX_PROCESSES];
    rk_local_input parts[RK_MAX_PROCESSES];
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_session *session = ranks->all[local].session;
        calls[local] = &session->request.signature;
        RK_ASSERT(session);
        sessions[local] = session;
        parts[local] = (rk_local_input){&session->request, session->input,
                                        rk_session_stable_input_fd(session)};
    }
    RK_TRY(rk_processes_compare_calls(ranks->recovery, calls, error));
    bool ready = false;
    RK_TRY(rk_finalize_save(dispatcher, &first->request, &ready, error));
    if (!ready) {
        return REKNIT_OK;
    }
    dispatcher->timing.call_began_us = rk_now_us();
    uint8_t flags = flags_for(dispatcher, &first->request, dispatcher->timing.call_began_us / 1000);
    bool ordinary = false;
    RK_TRY(rk_nccl_world_call_offer(&ranks->nccl, sessions, flags, &ordinary, error));
    *moved |= ordinary || rk_local_ranks_are_in_call(ranks);
    if (!ordinary) {
        return REKNIT_OK;
    }
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        ranks->all[local].session->ran_live = true;
    }
    ranks->caller = ranks->recovery->processes == 1 ? first : NULL;
    return rk_world_call_start(dispatcher->call, parts, flags, balance_of_messages(ranks), error);
}

static reknit_status advance_message_call(rk_local_ranks *ranks, rk_local_rank *trainer,
                                          bool *moved, rk_error *error) {
    rk_session *session = trainer->session;
    if (ranks->recovery->job_finished) {
        return REKNIT_FINISHED;
    }
    if (!rk_local_ranks_carry_messages(ranks) || ranks->live->images.holds_trainers) {
        return REKNIT_OK;
    }
    bool done;
    RK_TRY(rk_nccl_group_call_advance(&trainer->group_call, session, &session->reply.result, &done,
                                      error));
    if (done) {
        rk_reply_to_message_call(ranks, trainer);
        *moved = true;
    }
    return REKNIT_OK;
}

/* Sets *held if live state keeps the trainer's call from being routed just yet. */
static reknit_status hold_for_live_state(rk_local_ranks *ranks, const rk_session *session,
                                         bool *held, rk_error *error) {
    const rk_signature *signature = &session->request.signature;
    const rk_cursor *cursor = session->cursor;
    if (!cursor->loaded) {
        /* The protocol waits likewise for a call in flight, but knows nothing of NCCL's. */
        *held = signature->kind == RK_CALL_LOAD && ranks->recovery->held.boundary &&
                rk_local_ranks_are_in_call(ranks);
        return REKNIT_OK;
    }
    *held = ranks->live->images.holds_trainers;
    const rk_entry *entry = rk_journal_entry(ranks->journal, cursor->position);
    if (*held || !entry || !(entry->flags & RK_ENTRY_DROPPED) ||
        !rk_signature_equal(signature, &entry->signature)) {
        return REKNIT_OK;
    }
    bool ready = false;
    if (rk_local_ranks_carry_messages(ranks)) {
        RK_TRY(rk_borrower_fetch_result(&ranks->live->borrowers[session->local], cursor->position,
                                        session, &ready, error));
    }
    *held = !ready;
    return REKNIT_OK;
}

static reknit_status route(rk_dispatcher *dispatcher, rk_local_rank *trainer, bool *moved,
                           uint64_t *runnable, rk_error *error) {
    rk_local_ranks *ranks = dispatcher->ranks;
    rk_session *session = trainer->session;
    const rk_signature *signature = &session->request.signature;
    if (signature->kind == RK_CALL_LOAD && !ranks->recovery->job_finished &&
        rk_progress_query_is_open(&ranks->progress)) {
        return REKNIT_OK; /* its reply must say whether a replay follows */
    }
    if (signature->kind == RK_CALL_FINALIZE && !rk_finalize_mark(dispatcher)) {
        return REKNIT_OK;
    }
    bool held = false;
    RK_TRY(hold_for_live_state(ranks, session, &held, error));
    if (held && !ranks->recovery->job_finished) {
        return REKNIT_OK;
    }
    uint64_t position = session->cursor->loaded ? RK_NO_POSITION
                                                : rk_journal_find_setup(ranks->journal, signature,
                                                                        session->next_unkeyed);
    ranks->recovery->cursors[session->local].repeats_saved_step =
        session->request.repeats_saved_step != 0;
    rk_route way = rk_recovery_route(ranks->recovery, session->local, signature->kind, &position);
    *runnable |= (uint64_t)(way == RK_ROUTE_RUN) << session->local;
    if (way == RK_ROUTE_RUN || way == RK_ROUTE_WAIT) {
        return REKNIT_OK;
    }
    *moved = true;
    return rk_reply_from_journal(ranks, &dispatcher->timing, trainer, way, position, error);
}

static bool waits_for_message(const rk_session *session) {
    return session && session->has_request &&
           (session->past_barrier || !rk_request_is_worlds(&session->request));
}

static reknit_status dispatch_next_call(rk_dispatcher *dispatcher, rk_local_rank *trainer,
                                        bool *moved, uint64_t *runnable, rk_error *error) {
    rk_local_ranks *ranks = dispatcher->ranks;
    rk_session *session = trainer->session;
    const rk_recovery *recovery = ranks->recovery;
    RK_TRY(rk_session_fetch(session, error));
    if (rk_local_ranks_carry_messages(ranks)) {
        RK_TRY(rk_message_call_send_ahead(&trainer->message_call, session, moved, error));
        RK_TRY(rk_relays_drive(&trainer->relays, session, moved, error));
        RK_TRY(rk_borrower_drive(&ranks->live->borrowers[trainer->local], session, moved, error));
    }
    /* A failed job's trainer waits until the roster says so, for all to learn the same reason. */
    if (!session->has_request ||
        (recovery->status.failure != REKNIT_OK && !recovery->job_finished)) {
        return REKNIT_OK;
    }
    rk_reply_log_replay_done(ranks, session);
    if (!waits_for_message(session)) {
        return route(dispatcher, trainer, moved, runnable, error);
    }
    return advance_message_call(ranks, trainer, moved, error);
}

static void stop(rk_local_ranks *ranks, rk_local_rank *trainer, reknit_status status,
                 rk_error *error) {
    if (ranks->recovery->job_finished) {
        rk_local_ranks_disconnect(ranks, trainer, REKNIT_FINISHED, "the job has finished");
    } else if (status == REKNIT_INVALID) {
        rk_error_prefix(error, "the trainer has damaged its shared memory");
        rk_lifecycle_on_death(ranks, trainer);
        rk_local_ranks_disconnect(ranks, trainer, REKNIT_RESTART, error->text);
    } else if (trainer->session->cursor->loaded) {
        rk_local_ranks_fail(ranks, status, error);
    } else {
        rk_local_ranks_fail(ranks, rk_local_ranks_fail_in_setup(ranks, status, error), error);
    }
}

bool rk_dispatch(rk_dispatcher *dispatcher) {
    rk_local_ranks *ranks = dispatcher->ranks;
    bool moved = false;
    uint64_t runnable = 0;
    rk_error error;
    rk_local_ranks_poll_queues(ranks);
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_local_rank *trainer = &ranks->all[local];
        reknit_status status =
            trainer->session ? dispatch_next_call(dispatcher, trainer, &moved, &runnable, &error)
                             : REKNIT_OK;
        if (status != REKNIT_OK) {
            stop(ranks, trainer, status, &error);
            return true;
        }
        ranks->recovery->cursors[local].waits_for_message = waits_for_message(trainer->session);
    }
    rk_nccl_world_call_make_way_for_lending(&ranks->nccl);
    reknit_status status = rk_local_ranks_carry_messages(ranks)
                               ? rk_coordinators_drive(ranks->nccl.coordinators, &moved, &error)
                               : REKNIT_OK;
    if (status == REKNIT_OK && rk_processes_may_run(ranks->recovery, runnable) &&
        !rk_local_ranks_are_in_call(ranks)) {
        status = run(dispatcher, &moved, &error);
    }
    if (status != REKNIT_OK) {
        rk_local_ranks_fail(ranks, status, &error);
    }
    return moved || status != REKNIT_OK;
}
