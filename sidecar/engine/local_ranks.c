#include "engine/local_ranks.h"

#include "base/clock.h"

enum {
    EXIT_TIMEOUTS = 3
};

void rk_local_ranks_init(rk_local_ranks *ranks) {
    ranks->progress.context = &ranks->messages;
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_local_rank *trainer = &ranks->all[local];
        *trainer = (rk_local_rank){.local = local,
                                   .pidfd = -1,
                                   .message_call.context = &ranks->messages,
                                   .group_call = {.message_call = &trainer->message_call,
                                                  .coordinators = ranks->nccl.coordinators},
                                   .relays = {.context = &ranks->messages, .epoll = -1}};
    }
}

rk_local_rank *rk_local_ranks_find(rk_local_ranks *ranks, const rk_socket_client *client) {
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        if (ranks->all[local].client == client) {
            return &ranks->all[local];
        }
    }
    return NULL;
}

void rk_local_ranks_poll_queues(rk_local_ranks *ranks) {
    rk_journal *journal = ranks->journal;
    journal->wanted_from = rk_processes_replay_from(ranks->recovery);
    journal->needed_from = RK_NO_POSITION;
    journal->needed_until = 0;
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_session *session = ranks->all[local].session;
        const rk_cursor *cursor = &ranks->recovery->cursors[local];
        if (session) {
            rk_session_poll(session, journal);
            uint64_t in_use = rk_session_oldest_in_use(session);
            journal->needed_from = RK_MIN(journal->needed_from, in_use);
            if (in_use != RK_NO_POSITION) {
                journal->needed_until = RK_MAX(journal->needed_until, cursor->position);
            }
        }
    }
}

bool rk_local_ranks_carry_messages(const rk_local_ranks *ranks) {
    const rk_recovery *recovery = ranks->recovery;
    return recovery->mode == RK_LIVE && !recovery->held.diverged &&
           recovery->status.failure == REKNIT_OK && !rk_roster_ended(&ranks->view->roster);
}

uint64_t rk_local_ranks_waiting(const rk_local_ranks *ranks) {
    uint64_t waiting = 0;
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        const rk_local_rank *trainer = &ranks->all[local];
        const rk_session *session = trainer->session;
        bool waits = (trainer->client && trainer->client->waiting) ||
                     (session && session->published > session->completed);
        waiting |= (uint64_t)waits << local;
    }
    return rk_processes_waiting(ranks->recovery, waiting, rk_local_ranks_are_in_call(ranks));
}

void rk_local_ranks_disconnect(rk_local_ranks *ranks, rk_local_rank *trainer, reknit_status status,
                               const char *reason) {
    rk_session *session = trainer->session;
    if (session && status != REKNIT_OK) {
        rk_session_end(session, status, reason);
    }
    if (session) {
        rk_coordinators_forget(ranks->nccl.coordinators, session);
    }
    rk_nccl_group_call_reset(&trainer->group_call);
    rk_message_call_reset(&trainer->message_call);
    rk_relays_close(&trainer->relays);
    rk_live_state_set_session(ranks->live, trainer->local, NULL);
    if (session && session != ranks->caller) {
        rk_session_destroy(session, ranks->journal);
    }
    /* What surrounds a trainer may outlive it, and one that was told to restart may hang. */
    if (session && trainer->state != RK_TRAINER_FINALIZED) {
        trainer->kill_at = rk_now_ms() + EXIT_TIMEOUTS * ranks->settings->heartbeat_timeout_ms;
    }
    rk_socket_client_close(trainer->client);
    trainer->client = NULL;
    trainer->session = NULL;
    rk_recovery_trainer_left(ranks->recovery, trainer->local);
}

void rk_local_ranks_disconnect_all(rk_local_ranks *ranks, rk_trainer_state state,
                                   reknit_status status, const char *reason) {
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_local_rank *trainer = &ranks->all[local];
        if (trainer->session) {
            trainer->state = state;
            rk_local_ranks_disconnect(ranks, trainer, status, reason);
        }
    }
}

void rk_local_ranks_release_caller(rk_local_ranks *ranks) {
    if (ranks->caller && ranks->caller != ranks->all[0].session) {
        rk_session_destroy(ranks->caller, ranks->journal);
    }
    ranks->caller = NULL;
}

void rk_log_worker_refused(const rk_error *why) {
    rk_log(RK_ERROR, "peer_refused", NULL, "The job waits for another worker: %s.", why->text);
}

/* The receiver may only be restarting, so a rollback, which brings all into step, gets one try. */
static bool rollback_may_make_room(const rk_local_ranks *ranks) {
    const rk_rollback *last = &ranks->view->roster.rollback;
    bool tried = last->repeats > 0 && last->to.position == ranks->recovery->held.checkpoint;
    return !tried && ranks->recovery->mode == RK_LIVE &&
           rk_message_call_has_outrun(&ranks->messages);
}

void rk_local_ranks_fail(rk_local_ranks *ranks, reknit_status status, const rk_error *error) {
    if (status == REKNIT_RESTART || (status == REKNIT_NO_MEMORY && rollback_may_make_room(ranks))) {
        rk_recovery_diverge(ranks->recovery, error->text);
        return;
    }
    rk_error reason = *error;
    if (status == REKNIT_NO_MEMORY) {
        rk_error_prefix(&reason, "%s %d is out of memory",
                        ranks->recovery->processes > 1 ? "slot" : "rank", ranks->recovery->slot);
    } else if (status != REKNIT_MISMATCH) {
        status = REKNIT_FAILED;
    }
    rk_recovery_fail(ranks->recovery, status, reason.text);
    if (ranks->recovery->role == RK_ROLE_UNDERSTUDY) {
        ranks->setup_failed = true;
        rk_log_worker_refused(&reason);
        rk_local_ranks_disconnect_all(ranks, RK_TRAINER_REFUSED, status, reason.text);
    }
}

reknit_status rk_local_ranks_fail_in_setup(const rk_local_ranks *ranks, reknit_status status,
                                           const rk_error *error) {
    bool again = status == REKNIT_MISMATCH && ranks->recovery->held.setup_ended &&
                 rk_recovery_setup_differs(ranks->recovery, error->text);
    return again ? REKNIT_RESTART : status;
}
