#include "engine/trainer_lifecycle.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "protocol/fingerprint.h"
#include "telemetry/stats.h"

enum {
    SIGNALLED = 128,
    /* Not REKNIT_EXIT_FAILED, on which users may have Kubernetes fail the whole Job. */
    EXIT_REFUSED = 1
};

static bool reply(rk_packet *packet, reknit_status status, uint64_t value, const char *text) {
    packet->status = status;
    packet->value = value;
    rk_text_copy(packet->text, sizeof packet->text, text);
    return true;
}

static int rank_of(const rk_local_ranks *ranks, const rk_local_rank *trainer) {
    const rk_recovery *recovery = ranks->recovery;
    return recovery->slot == RK_NO_SLOT
               ? -1
               : recovery->slot * (int)recovery->processes + (int)trainer->local;
}

void rk_lifecycle_on_death(rk_local_ranks *ranks, rk_local_rank *trainer) {
    if (trainer->state == RK_TRAINER_FINALIZED && trainer->session &&
        !rk_session_all_consumed(trainer->session)) {
        trainer->state = RK_TRAINER_JOINED; /* it died inside finalize, which harms nothing */
    }
    if (trainer->state == RK_TRAINER_FINALIZED || ranks->view->failure != REKNIT_OK) {
        return;
    }
    if (trainer->session && rk_session_is_corrupt(trainer->session)) {
        trainer->state = RK_TRAINER_RESTARTING; /* it may have read that the job was over */
    }
    rk_restart_count_death(&ranks->restarts, ranks->recovery, trainer->local,
                           trainer->state == RK_TRAINER_HUNG);
    if (ranks->recovery->slot == RK_NO_SLOT) {
        return; /* it was waiting in init, and had nothing to lose */
    }
    rk_stats_count(RK_RECOVERY_TRAINER_RESTART);
    rk_log(RK_WARN, "trainer_lost",
           RK_FIELDS(RK_NUMBER("slot", ranks->recovery->slot),
                     RK_NUMBER("rank", rank_of(ranks, trainer)),
                     RK_NUMBER("call", ranks->recovery->cursors[trainer->local].position),
                     RK_NUMBER("step", ranks->journal->committed.step)),
           "This worker's trainer has ended early. Its successor will replay from the journal.");
}

void rk_lifecycle_end_hung(rk_local_ranks *ranks, rk_events *events) {
    uint64_t hung =
        rk_restart_take_hung(&ranks->restarts, ranks->recovery, rk_local_ranks_waiting(ranks));
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_local_rank *trainer = &ranks->all[local];
        /* On its own backend, a rank that others wait for has only more to do after training. */
        if (!(hung >> local & 1) || !trainer->session || ranks->own_backend) {
            continue;
        }
        int rank = rank_of(ranks, trainer);
        rk_emit_own(
            events, RK_WARN, "trainer_hung",
            RK_FIELDS(RK_NUMBER("rank", rank), RK_NUMBER("call", ranks->recovery->held.done)),
            "Rank %d has kept the others waiting beyond the stall-timeout, and is restarted. "
            "It gets twice the time if it stalls here again.",
            rank);
        trainer->state = RK_TRAINER_HUNG;
        rk_lifecycle_on_death(ranks, trainer);
        rk_local_ranks_disconnect(ranks, trainer, REKNIT_RESTART,
                                  "this trainer kept the others waiting beyond the stall-timeout");
        trainer->kill_at = rk_now_ms();
    }
}

static void name_trainer(const rk_local_ranks *ranks, const rk_local_rank *trainer,
                         rk_error *error) {
    if (ranks->recovery->slot != RK_NO_SLOT) {
        rk_error_prefix(error, "rank %d (%s)", rank_of(ranks, trainer), ranks->pod);
    } else {
        rk_error_prefix(error, "%s", ranks->pod);
    }
}

/* Ends the job, and answers once the roster says so. A worker that the running job has not taken in
 * is only sent away. */
static bool fail_job(rk_local_ranks *ranks, rk_packet *packet, const rk_error *error) {
    if (ranks->recovery->slot == RK_NO_SLOT && ranks->view->roster.epoch > 0) {
        return reply(packet, REKNIT_INVALID, EXIT_REFUSED, error->text);
    }
    rk_local_ranks_fail(ranks, REKNIT_FAILED, error);
    return false;
}

static void describe_exit(uint64_t code, rk_error *error) {
    rk_text_append(error->text, sizeof error->text, "%s %" PRIu64,
                   code > SIGNALLED ? "by signal" : "with exit code",
                   code > SIGNALLED ? code - SIGNALLED : code);
}

/* `code` is NULL where only the trainer's return shows that it died. */
static rk_restart_step decide_restart(rk_local_ranks *ranks, const rk_local_rank *trainer,
                                      const uint64_t *code, rk_error *why) {
    const rk_deaths *deaths = &ranks->restarts.deaths[trainer->local];
    rk_error_set(why, "the trainer died %" PRIu32 " times and got no further than call %" PRIu64,
                 deaths->count, deaths->call);
    if (code && trainer->state == RK_TRAINER_HUNG) {
        rk_text_append(why->text, sizeof why->text, ", last for hanging beyond the stall-timeout");
    } else if (code && *code == 0) {
        rk_text_append(why->text, sizeof why->text, ", last by exiting 0 without calling %s",
                       trainer->state == RK_TRAINER_DIED_EARLY ? "init" : "finalize");
    } else if (code) {
        rk_text_append(why->text, sizeof why->text, ", last ");
        describe_exit(*code, why);
    }
    if (ranks->shared_a_local_rank) {
        rk_text_append(why->text, sizeof why->text, " (two processes had the same LOCAL_RANK)");
    }
    name_trainer(ranks, trainer, why);
    rk_restart_step step = rk_restart_decide(&ranks->restarts, ranks->recovery, ranks->view,
                                             trainer->local, why->text);
    if (step == RK_RESTART_GIVE_UP) {
        rk_local_ranks_fail(ranks, REKNIT_FAILED, why);
        return RK_RESTART_WAIT;
    }
    return step;
}

/* Inputs can be verified only if they come to the host. */
static unsigned transport_flags(const rk_local_ranks *ranks) {
    rk_transport transport = ranks->settings->transport;
    if (transport == RK_TRANSPORT_STAGED || ranks->view->roster.policy.verify_replay) {
        return 0;
    }
    return RK_JOIN_USES_NCCL | (transport == RK_TRANSPORT_NCCL ? RK_JOIN_NEEDS_NCCL : 0U);
}

static bool attach(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet) {
    rk_error error;
    reknit_status status = rk_session_create(ranks->journal, ranks->recovery, trainer->local,
                                             &trainer->session, &error);
    if (status != REKNIT_OK) {
        return reply(packet, status, 0, error.text);
    }
    rk_session *session = trainer->session;
    const rk_recovery *recovery = ranks->recovery;
    const rk_roster *roster = &ranks->view->roster;
    bool replaying = rk_recovery_replaying(recovery, trainer->local);
    session->catching_up = replaying || ranks->restarts.deaths[trainer->local].count > 0 ||
                           roster->slots[recovery->seat].since_epoch > 1;
    session->elastic = rk_roster_elastic(roster);
    packet->rank = session->rank;
    packet->size = session->world_size;
    packet->processes = recovery->processes;
    packet->fds[RK_FD_INPUT] = session->input_fd;
    packet->fds[RK_FD_JOURNAL] = ranks->journal->arena.read_only_fd;
    packet->fds[RK_FD_WAKE_SIDECAR] = packet->fds[RK_FD_WAKE_TRAINER] = session->trainer_wake_fd;
    packet->fds[RK_FD_STATE] = session->trainer_state_fd;
    packet->fd_count = RK_MAX_FDS;
    rk_live_state_set_session(ranks->live, trainer->local, session);
    uint64_t flags = (replaying ? RK_JOIN_REPLAYING : 0U) |
                     (session->elastic ? RK_JOIN_ELASTIC : 0U) |
                     (roster->policy.has_checkpoint_dir ? RK_JOIN_HAS_CHECKPOINT_DIR : 0U) |
                     (ranks->settings->trace ? RK_JOIN_TRACED : 0U) | transport_flags(ranks);
    return reply(packet, REKNIT_OK, flags, "");
}

/* Before the job has an environment, the worker's processes must agree on its own. */
static reknit_status compare_with_neighbours(const rk_local_ranks *ranks,
                                             const rk_local_rank *trainer, const char *environment,
                                             rk_error *error) {
    const rk_recovery *recovery = ranks->recovery;
    const char *by_rank[RK_MAX_PROCESSES];
    for (uint32_t local = 0; local < recovery->processes; local++) {
        by_rank[local] = recovery->cursors[local].present ? recovery->status.environment : NULL;
    }
    by_rank[trainer->local] = environment;
    if (ranks->view->roster.epoch > 0 ||
        rk_fingerprints_compare(by_rank, recovery->processes, error) == REKNIT_OK) {
        return REKNIT_OK;
    }
    rk_error_prefix(error, "among the local ranks of %s", ranks->pod);
    return REKNIT_MISMATCH;
}

bool rk_lifecycle_on_join(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet) {
    const rk_view *view = ranks->view;
    rk_error error;
    if (trainer->script_ended && trainer->state == RK_TRAINER_FINALIZED) {
        return reply(packet, REKNIT_FAILED, 0,
                     "an earlier script of this command has finished the job: give each "
                     "distributed script a job of its own");
    }
    trainer->state = RK_TRAINER_JOINED;
    trainer->pid = packet->size;
    if (trainer->pidfd >= 0) {
        close(trainer->pidfd);
    }
    trainer->pidfd = rk_socket_client_open_pidfd(trainer->client);
    trainer->exit_code = 0;
    trainer->kill_at = 0;
    if (view->failure != REKNIT_OK) {
        return reply(packet, view->failure, 0, view->reason);
    }
    if (view->roster.failure != REKNIT_OK) {
        return reply(packet, view->roster.failure, 0, view->roster.reason);
    }
    if (view->roster.phase == RK_PHASE_FINISHED) {
        return reply(packet, REKNIT_FINISHED, 0, "the job has finished");
    }
    if (ranks->recovery->status.failure != REKNIT_OK) {
        return false;
    }
    if (view->roster.epoch > 0 &&
        rk_fingerprint_admit(view->roster.environment, packet->text, &error) != REKNIT_OK) {
        trainer->state = RK_TRAINER_REFUSED;
        rk_log_worker_refused(&error);
        return reply(packet, REKNIT_MISMATCH, 0, error.text);
    }
    /* With no reknit-exec, it is in a new container already. */
    rk_restart_step step = decide_restart(ranks, trainer, NULL, &error);
    if (step == RK_RESTART_WAIT) {
        return false;
    }
    if (step == RK_RESTART_DISMISS) {
        return reply(packet, REKNIT_INVALID, EXIT_REFUSED, error.text);
    }
    if (compare_with_neighbours(ranks, trainer, packet->text, &error) != REKNIT_OK) {
        rk_local_ranks_fail(ranks, REKNIT_MISMATCH, &error);
        return false;
    }
    rk_recovery_trainer_came(ranks->recovery, trainer->local, packet->text);
    return rk_recovery_can_serve(ranks->recovery) && attach(ranks, trainer, packet);
}

/* A shell may turn any death into exit code 0, so that is believed only of the very process that
 * called init, or of a command that is no shell while the job is yet to begin. */
static bool meant_to_exit(const rk_local_ranks *ranks, const rk_local_rank *trainer,
                          const rk_packet *packet) {
    if (trainer->state == RK_TRAINER_ABSENT) {
        return packet->value == 0 && packet->processes == 1 && ranks->view->roster.epoch == 0;
    }
    return packet->value == 0 && trainer->state == RK_TRAINER_JOINED &&
           trainer->pid == packet->size;
}

static bool answer_crash(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet) {
    if (trainer->state == RK_TRAINER_ABSENT) {
        trainer->state = RK_TRAINER_DIED_EARLY;
        rk_restart_count_death(&ranks->restarts, ranks->recovery, trainer->local, false);
        if (packet->value == 0) {
            rk_log(RK_WARN, "trainer_lost", RK_FIELDS(RK_NUMBER("slot", ranks->recovery->slot)),
                   "The command exited 0 without calling init. A shell may have hidden a crash, "
                   "so this counts as one.");
        }
    }
    rk_error why;
    switch (decide_restart(ranks, trainer, &packet->value, &why)) {
    case RK_RESTART_WAIT:
        return false;
    case RK_RESTART_IN_PLACE:
        return reply(packet, REKNIT_RESTART,
                     (uint64_t)rk_restart_delay_ms(&ranks->restarts, trainer->local), "");
    default:
        rk_text_append(why.text, sizeof why.text,
                       ". This container ends, so that a new one may do better");
        return reply(packet, REKNIT_INVALID, EXIT_REFUSED, why.text);
    }
}

static bool answer_early_exit(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet) {
    if (trainer->state == RK_TRAINER_RESTARTING) {
        return reply(packet, REKNIT_RESTART, 0, "");
    }
    if (trainer->state == RK_TRAINER_REFUSED) {
        return reply(packet, REKNIT_MISMATCH, EXIT_REFUSED, "");
    }
    if (packet->text[0] || meant_to_exit(ranks, trainer, packet)) {
        rk_error error;
        rk_error_set(&error, "the trainer exited 0 without calling %s",
                     trainer->state == RK_TRAINER_ABSENT ? "init" : "finalize");
        if (packet->text[0]) {
            rk_error_set(&error, "%s", packet->text);
        }
        name_trainer(ranks, trainer, &error);
        return fail_job(ranks, packet, &error);
    }
    if (trainer->state == RK_TRAINER_OUT_OF_MEMORY &&
        (packet->value == REKNIT_EXIT_FAILED || packet->value == 0)) {
        rk_local_ranks_fail(ranks, REKNIT_NO_MEMORY, &trainer->refusal);
        return false;
    }
    return answer_crash(ranks, trainer, packet);
}

/* Only work after finalize can still go wrong. The pod stays until the roster has that, or its
 * successor would find the job finished, and succeed. */
static bool answer_late_exit(rk_local_ranks *ranks, const rk_local_rank *trainer,
                             rk_packet *packet) {
    const rk_roster *roster = &ranks->view->roster;
    if (trainer->state != RK_TRAINER_FINALIZED) {
        return roster->failure == REKNIT_OK
                   ? reply(packet, REKNIT_FINISHED, 0, "")
                   : reply(packet, roster->failure, REKNIT_EXIT_FAILED, roster->reason);
    }
    if (packet->value == 0) {
        packet->value = trainer->exit_code;
    }
    if (packet->value != 0 && roster->failure == REKNIT_OK) {
        rk_error why;
        rk_error_set(&why, "after finalize, the trainer ended ");
        describe_exit(packet->value, &why);
        name_trainer(ranks, trainer, &why);
        rk_recovery_fail_after_finalize(ranks->recovery, why.text);
        return false;
    }
    return reply(packet, REKNIT_FINISHED, packet->value, "");
}

static bool answer_exit(rk_local_ranks *ranks, rk_drain *drain, rk_local_rank *trainer,
                        rk_packet *packet) {
    const rk_view *view = ranks->view;
    if (view->failure != REKNIT_OK) {
        bool refused = ranks->setup_failed && view->roster.phase != RK_PHASE_FAILED;
        return reply(packet, view->failure, refused ? EXIT_REFUSED : REKNIT_EXIT_FAILED,
                     view->reason);
    }
    if (view->roster.phase == RK_PHASE_FINISHED) {
        return answer_late_exit(ranks, trainer, packet);
    }
    if (ranks->recovery->status.failure != REKNIT_OK) {
        return false;
    }
    if (rk_drain_is_due(drain)) {
        /* The pod may end with its trainer's container. */
        return rk_drain_may_go(drain) && reply(packet, REKNIT_UNAVAILABLE, REKNIT_EXIT_RESTART, "");
    }
    return answer_early_exit(ranks, trainer, packet);
}

/* A trainer reports its own exit code, but cannot report SIGKILL. */
static bool may_hide_late_death(const rk_local_rank *trainer, const rk_packet *packet) {
    return trainer->state == RK_TRAINER_FINALIZED && packet->value == 0 && packet->size != 0 &&
           packet->size != trainer->pid && trainer->pidfd >= 0;
}

bool rk_lifecycle_on_exit(rk_local_ranks *ranks, rk_drain *drain, rk_local_rank *trainer,
                          rk_packet *packet) {
    trainer->kill_at = 0;
    if (may_hide_late_death(trainer, packet)) {
        packet->fds[packet->fd_count++] = trainer->pidfd;
        trainer->pidfd = -1;
        return true;
    }
    if (!answer_exit(ranks, drain, trainer, packet)) {
        return false;
    }
    trainer->state = RK_TRAINER_ABSENT;
    trainer->script_ended = false;
    return true;
}

/* A trainer that is on its way out for good has until its pod ends. */
bool rk_lifecycle_on_watch(rk_local_ranks *ranks, const rk_drain *drain, rk_packet *packet) {
    const rk_view *view = ranks->view;
    bool for_good =
        rk_drain_is_due(drain) || rk_roster_ended(&view->roster) || view->failure != REKNIT_OK;
    bool is_new = packet->value != 0; /* so its trainers are too */
    uint64_t due = packet->value = 0;
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        rk_local_rank *trainer = &ranks->all[local];
        if (trainer->kill_at != 0 && (is_new || trainer->kill_at <= rk_now_ms())) {
            trainer->kill_at = 0;
            due |= (uint64_t)(!is_new && (!for_good || trainer->state == RK_TRAINER_HUNG)) << local;
        }
    }
    rk_error wait;
    bool waits = rk_view_tell_wait(view, &ranks->told_awaited, &wait);
    return (due != 0 || waits) && reply(packet, REKNIT_OK, due, waits ? wait.text : "");
}

int64_t rk_lifecycle_watch_timeout(const rk_local_ranks *ranks, int64_t timeout_ms) {
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        int64_t kill_at = ranks->all[local].kill_at;
        if (kill_at != 0) {
            timeout_ms = rk_shorten_timeout(timeout_ms, RK_MAX(kill_at - rk_now_ms(), 0));
        }
    }
    return timeout_ms;
}
