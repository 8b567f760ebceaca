#include "engine/status.h"

#include "base/clock.h"
#include "telemetry/stats.h"
#include "telemetry/status_json.h"
#include "telemetry/status_server.h"

static uint64_t slowest_position(const rk_recovery *recovery) {
    uint64_t position = RK_NO_POSITION;
    for (uint32_t local = 0; local < recovery->processes; local++) {
        position = RK_MIN(position, recovery->cursors[local].position);
    }
    return position;
}

static bool is_catching_up(const rk_local_ranks *ranks) {
    bool behind = false;
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        const rk_session *session = ranks->all[local].session;
        behind |= !session || session->catching_up;
    }
    return behind && !ranks->recovery->status.finalized;
}

rk_progress rk_status_progress(const rk_status_sources *sources) {
    const rk_local_ranks *ranks = sources->ranks;
    rk_progress progress =
        rk_restart_progress(&ranks->restarts, ranks->recovery, rk_local_ranks_waiting(ranks));
    progress.step = ranks->journal->committed.step;
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        const rk_session *session = ranks->all[local].session;
        progress.answered += session ? session->completed : 0;
        progress.answered += ranks->live->borrowers[local].chunks; /* or a long borrow is a hang */
    }
    return progress;
}

void rk_status_post(const rk_status_sources *sources) {
    const rk_local_ranks *ranks = sources->ranks;
    const rk_recovery *recovery = ranks->recovery;
    rk_counters *counters = rk_stats_counters();
    rk_figure_set(&counters->calls, recovery->held.done);
    rk_figure_set(&counters->step, ranks->journal->committed.step);
    rk_figure_set(&counters->journal_bytes, rk_arena_used(&ranks->journal->arena));
    rk_figure_set(&counters->journal_limit_bytes, ranks->journal->arena.budget);
    rk_stats_post(ranks->view, &(rk_own_state){.role = recovery->role,
                                               .slot = recovery->slot,
                                               .begun = recovery->held.done > 0,
                                               .paused = sources->pause->active,
                                               .catching_up = is_catching_up(ranks)});
    if (recovery->status.has_trainer) {
        rk_status_server_open();
    }
}

/* The call that ends a pause has waited for a replay, and counts as part of that. */
void rk_status_time_call(const rk_status_sources *sources, int64_t began_us) {
    if (!sources->pause->active) {
        rk_histogram_add(&rk_stats_counters()->latency[sources->call->entry.signature.kind],
                         rk_now_us() - began_us);
    }
}

void rk_status_describe(const rk_status_sources *sources, rk_buffer *text) {
    const rk_local_ranks *ranks = sources->ranks;
    static const char *const modes[] = {[RK_WAITING] = "waiting",
                                        [RK_PAUSED] = "paused",
                                        [RK_SYNCING] = "syncing",
                                        [RK_LIVE] = "live"};
    const rk_recovery *recovery = ranks->recovery;
    const rk_journal *journal = ranks->journal;
    cJSON *status = rk_json_new_object();
    rk_json_put_text(status, "state", modes[recovery->mode]);
    rk_json_put_integer(status, "processes", recovery->processes);
    rk_json_put_bool(status, "trainer", recovery->status.has_trainer);
    rk_json_put_integer(status, "calls", (int64_t)recovery->held.done);
    rk_json_put_integer(status, "trainer_calls", (int64_t)slowest_position(recovery));
    const rk_nccl_coordinator *coordinator = rk_coordinators_at_work(ranks->nccl.coordinators);
    const rk_signature *running =
        coordinator ? &coordinator->signature : &sources->call->entry.signature;
    rk_json_put_text(status, "running",
                     coordinator || ranks->recovery->in_flight ? rk_signature_describe(running).text
                                                               : "");
    rk_json_put_bool(status, "in_nccl", coordinator && coordinator->voter.phase == RK_NCCL_RUNNING);
    rk_json_put_integer(status, "nccl_votes", (int64_t)ranks->nccl.coordinators->votes);
    rk_json_put_integer(status, "step", (int64_t)journal->committed.step);
    rk_json_put_integer(status, "journal_bytes", (int64_t)rk_arena_used(&journal->arena));
    rk_json_put_integer(status, "journal_limit_bytes", (int64_t)journal->arena.budget);
    rk_status_json_put(status, ranks->view, ranks->pod, recovery->role, recovery->slot);
    rk_json_print(text, status);
    cJSON_Delete(status);
}
