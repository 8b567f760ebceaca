#include "telemetry/metrics.h"

#include "base/clock.h"
#include "telemetry/stats.h"

static void put_ring(rk_buffer *text, const rk_view *view) {
    const rk_roster *roster = &view->roster;
    rk_metric phases = rk_metric_begin(text, "gauge", "reknit_ring_phase", "phase",
                                       "1 for the phase that the job is in.");
    for (rk_phase phase = 0; phase < RK_PHASES; phase++) {
        rk_metric_put(&phases, rk_phase_name(phase), roster->phase == phase);
    }
    rk_put_metric(text, "gauge", "reknit_ring_slots", roster->slot_count,
                  "The workers that the job wants.");
    rk_put_metric(text, "gauge", "reknit_ring_workers", rk_roster_seated(roster),
                  "The slots that have a worker.");
    rk_put_metric(text, "gauge", "reknit_ring_spares", roster->spares,
                  "Workers that are ready to take a slot.");
    rk_put_metric(text, "gauge", "reknit_ring_epoch", (double)roster->epoch,
                  "Changes of the ring's members or links.");
    rk_put_metric(text, "gauge", "reknit_ring_stalled_slots",
                  rk_slot_set_count(&view->hints.stalled),
                  "Slots that have long kept the others waiting.");
}

static void put_worker(rk_buffer *text, const rk_stats_snapshot *snapshot, rk_counters *counters) {
    rk_metric roles =
        rk_metric_begin(text, "gauge", "reknit_role", "role", "1 for this worker's role.");
    for (rk_role role = RK_ROLE_SPARE; role <= RK_ROLE_RETIRING; role++) {
        rk_metric_put(&roles, rk_role_name(role), snapshot->own.role == role);
    }
    rk_put_metric(text, "gauge", "reknit_slot", snapshot->own.slot, "This worker's slot, or -1.");
    rk_put_metric(text, "gauge", "reknit_leader",
                  snapshot->view.roster.leader.incarnation == snapshot->view.incarnation,
                  "1 if this sidecar keeps the roster.");
    rk_put_metric(text, "gauge", "reknit_notice", rk_notice_given(&snapshot->view.notice),
                  "1 if this pod has a notice of its end.");
    rk_put_metric(text, "gauge", "reknit_step", rk_figure_get(&counters->step),
                  "The step of the newest checkpoint.");
    rk_put_metric(text, "gauge", "reknit_calls", rk_figure_get(&counters->calls),
                  "The position in the job's history of calls.");
    rk_put_metric(text, "gauge", "reknit_journal_bytes", rk_figure_get(&counters->journal_bytes),
                  "Memory that results, messages and checkpoints take.");
    rk_put_metric(text, "gauge", "reknit_journal_limit_bytes",
                  rk_figure_get(&counters->journal_limit_bytes), "The most that they may take.");
}

static void put_time(rk_buffer *text, const rk_timeline *timeline) {
    int64_t now = rk_now_ms();
    double all = 0;
    rk_metric time = rk_metric_begin(text, "counter", "reknit_worker_seconds_total", "activity",
                                     "This worker's time in a slot.");
    for (rk_activity activity = 0; activity < RK_WORKER_ACTIVITIES; activity++) {
        double spent = (double)rk_timeline_spent_ms(timeline, now, activity);
        rk_metric_put(&time, rk_activity_name(activity), spent / 1e3);
        all += spent;
    }
    rk_metric goodput = rk_metric_begin(text, "gauge", "reknit_goodput_ratio", NULL,
                                        "The share of that time in which it trained.");
    if (all > 0) {
        rk_metric_put(&goodput, NULL,
                      (double)rk_timeline_spent_ms(timeline, now, RK_SLOT_TRAINING) / all);
    }
}

static void put_recoveries(rk_buffer *text, rk_counters *counters) {
    static const char *const names[RK_RECOVERY_KINDS] = {
        [RK_RECOVERY_TRAINER_RESTART] = "trainer_restart",
        [RK_RECOVERY_REPLACEMENT] = "replacement",
        [RK_RECOVERY_HAND_OVER] = "hand_over",
        [RK_RECOVERY_SHRINK] = "shrink",
        [RK_RECOVERY_GROWTH] = "growth",
        [RK_RECOVERY_ROLLBACK_MEMORY] = "rollback_memory",
        [RK_RECOVERY_ROLLBACK_DISK] = "rollback_disk"};
    rk_metric kinds = rk_metric_begin(text, "counter", "reknit_recoveries_total", "kind",
                                      "What this sidecar has seen the job do to go on.");
    for (size_t kind = 0; kind < RK_RECOVERY_KINDS; kind++) {
        rk_metric_put(&kinds, names[kind], rk_figure_get(&counters->recoveries[kind]));
    }
    rk_put_metric(text, "counter", "reknit_pauses_total", rk_figure_get(&counters->pauses),
                  "Pauses of the ring that have ended.");
    rk_metric phases = rk_metric_begin(text, "counter", "reknit_pause_seconds_total", "phase",
                                       "The length of those pauses.");
    for (rk_pause_phase phase = 0; phase < RK_PAUSE_PHASES; phase++) {
        rk_metric_put(&phases, rk_pause_phase_name(phase),
                      rk_figure_get(&counters->pause_ms[phase]) / 1e3);
    }
}

static void put_latency(rk_buffer *text, rk_counters *counters) {
    static const char *const names[RK_CALL_KINDS] = {
        [RK_CALL_ALLREDUCE] = "allreduce", [RK_CALL_BROADCAST] = "broadcast",
        [RK_CALL_ALLGATHER] = "allgather", [RK_CALL_ALLGATHERV] = "allgatherv",
        [RK_CALL_BARRIER] = "barrier",     [RK_CALL_CHECKPOINT] = "checkpoint"};
    rk_metric latency =
        rk_metric_begin(text, "histogram", "reknit_collective_duration_seconds", "kind",
                        "Live calls of the world, with the wait for the slowest worker.");
    for (size_t kind = 0; kind < RK_CALL_KINDS; kind++) {
        if (names[kind]) {
            rk_metric_put_histogram(&latency, names[kind], &counters->latency[kind]);
        }
    }
}

void rk_metrics_describe(rk_buffer *text) {
    const rk_stats_snapshot *snapshot = rk_stats_take_snapshot();
    rk_counters *counters = rk_stats_counters();
    put_ring(text, &snapshot->view);
    put_worker(text, snapshot, counters);
    put_time(text, &snapshot->timeline);
    put_recoveries(text, counters);
    put_latency(text, counters);
}
