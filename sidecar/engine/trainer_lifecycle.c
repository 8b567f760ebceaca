#include "engine/trainer_lifecycle.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "protocol/fingerprint.h"
#include "telemetry/stats.h"

/* With no call completed in between. Preemption does not strike so exactly. */
enum {
    MOST_DEATHS = 5,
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

static void count_death(const rk_local_ranks *ranks, rk_local_rank *trainer) {
    if (trainer->died_at != ranks->recovery->held.done) {
        trainer->died_at = ranks->recovery->held.done;
        trainer->deaths = 0;
    }
    trainer->deaths++;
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
    count_death(ranks, trainer);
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

/* Ends the job, and answers once the roster says so. A worker that the running job has not taken in
 * is only sent away. */
static bool fail_job(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet,
                     rk_error *error) {
    if (ranks->recovery->slot != RK_NO_SLOT) {
        rk_error_prefix(error, "rank %d (%s)", rank_of(ranks, trainer), ranks->pod);
    } else {
        rk_error_prefix(error, "%s", ranks->pod);
    }
    if (ranks->recovery->slot == RK_NO_SLOT && ranks->view->roster.epoch > 0) {
        trainer->deaths = 0;
        return reply(packet, REKNIT_INVALID, EXIT_REFUSED, error->text);
    }
    rk_local_ranks_fail(ranks, REKNIT_FAILED, error);
    return false;
}

static void describe_deaths(const rk_local_rank *trainer, rk_error *error) {
    rk_error_set(error, "the trainer died %" PRIu32 " times and got no further than call %" PRIu64,
                 trainer->deaths, trainer->died_at);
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
    session->catching_up =
        replaying || trainer->deaths > 0 || roster->slots[recovery->seat].since_epoch > 1;
    session->elastic = rk_roster_elastic(roster);
    packet->rank = session->rank;
    packet->size = session->world_size;
    packet->processes = recovery->processes;
    packet->fds[RK_FD_INPUT] = session->input_fd;
    packet->fds[RK_FD_JOURNAL] = ranks->journal->arena.read_only_fd;
    packet->fds[RK_FD_WAKE_SIDECAR] = packet->fds[RK_FD_WAKE_TRAINER] = session->trainer_wake_fd;
    packet->fd_count = RK_MAX_FDS;
    uint64_t flags = (replaying ? RK_JOIN_REPLAYING : 0U) |
                     (session->elastic ? RK_JOIN_ELASTIC : 0U) |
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
    trainer->state = RK_TRAINER_JOINED;
    if (view->failure != REKNIT_OK) {
        return reply(packet, view->failure, 0, view->reason);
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
    if (trainer->deaths >= MOST_DEATHS && trainer->died_at == ranks->recovery->held.done) {
        describe_deaths(trainer, &error);
        return fail_job(ranks, trainer, packet, &error);
    }
    if (compare_with_neighbours(ranks, trainer, packet->text, &error) != REKNIT_OK) {
        rk_local_ranks_fail(ranks, REKNIT_MISMATCH, &error);
        return false;
    }
    rk_recovery_trainer_came(ranks->recovery, trainer->local, packet->text);
    return rk_recovery_can_serve(ranks->recovery) && attach(ranks, trainer, packet);
}

static bool decide_on_exit(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet,
                           rk_trainer_state state) {
    uint64_t code = packet->value;
    rk_error error;
    if (state == RK_TRAINER_RESTARTING) {
        return reply(packet, REKNIT_RESTART, 0, "");
    }
    if (state == RK_TRAINER_REFUSED) {
        return reply(packet, REKNIT_MISMATCH, EXIT_REFUSED, "");
    }
    if (packet->text[0]) {
        rk_error_set(&error, "%s", packet->text);
        return fail_job(ranks, trainer, packet, &error);
    }
    if (state == RK_TRAINER_OUT_OF_MEMORY && code == REKNIT_EXIT_FAILED) {
        rk_local_ranks_fail(ranks, REKNIT_NO_MEMORY, &trainer->refusal);
        return false;
    }
    if (code == 0) {
        rk_error_set(&error, "the trainer exited 0 without calling %s",
                     state == RK_TRAINER_ABSENT ? "init" : "finalize");
        return fail_job(ranks, trainer, packet, &error);
    }
    if (state == RK_TRAINER_ABSENT) {
        count_death(ranks, trainer);
    }
    if (trainer->deaths < MOST_DEATHS) {
        return reply(packet, REKNIT_RESTART, 0, "");
    }
    describe_deaths(trainer, &error);
    rk_text_append(error.text, sizeof error.text, ", last %s %" PRIu64,
                   code > SIGNALLED ? "by signal" : "with exit code",
                   code > SIGNALLED ? code - SIGNALLED : code);
    return fail_job(ranks, trainer, packet, &error);
}

bool rk_lifecycle_on_exit(rk_local_ranks *ranks, rk_drain *drain, rk_local_rank *trainer,
                          rk_packet *packet) {
    const rk_view *view = ranks->view;
    rk_trainer_state state = trainer->state;
    if (view->failure != REKNIT_OK) {
        bool refused = ranks->setup_failed && view->roster.phase != RK_PHASE_FAILED;
        return reply(packet, view->failure, refused ? EXIT_REFUSED : REKNIT_EXIT_FAILED,
                     view->reason);
    }
    if (view->roster.phase == RK_PHASE_FINISHED) {
        trainer->state = RK_TRAINER_ABSENT;
        /* Only work after finalize can still have gone wrong. */
        return reply(packet, REKNIT_FINISHED, state == RK_TRAINER_FINALIZED ? packet->value : 0,
                     "");
    }
    if (ranks->recovery->status.failure != REKNIT_OK) {
        return false;
    }
    bool leaving = rk_drain_is_due(drain);
    if (leaving && !rk_drain_may_go(drain)) {
        return false; /* the pod may end with its trainer's container */
    }
    trainer->state = RK_TRAINER_ABSENT;
    if (leaving) {
        return reply(packet, REKNIT_UNAVAILABLE, REKNIT_EXIT_RESTART, "");
    }
    return decide_on_exit(ranks, trainer, packet, state);
}
