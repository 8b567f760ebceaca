#include "sim/sidecar.h"

#include <string.h>

#include "protocol/membership/member_state.h"
#include "sim/checks.h"
#include "sim/data.h"
#include "sim/disk.h"
#include "sim/network.h"
#include "sim/restart.h"
#include "sim/store.h"

static uint64_t dial(void *process, const rk_identity *member) {
    return sim_network_dial(process, member->host);
}

static void send_bytes(void *process, uint64_t link, const void *bytes, size_t length) {
    sim_network_send(process, link, bytes, length);
}

static void hang_up(void *process, uint64_t link) {
    sim_network_hang_up(process, link);
}

static void read_roster(void *process) {
    sim_store_read(process);
}

static void write_roster(void *process, const rk_roster *roster) {
    sim_store_write(process, roster);
}

static void watch_pods(void *process, bool wanted) {
    sim_store_watch(process, wanted);
}

static void scan_disk(void *process, const rk_rollback *rollback) {
    sim_disk_scan(process, rollback);
}

/* Between the two threads only the newest view or status is seen, and late. */
static void hand_over(sim_process *process, bool *on_its_way, void (*run)(const sim_event *)) {
    if (!*on_its_way) {
        *on_its_way = true;
        sim_after(sim_delay(1, 60), (sim_event){.run = run, .process = process});
    }
}

static void take_view(const sim_event *event) {
    sim_control *control = &event->process->control;
    control->view_on_its_way = false;
    sim_data_follow(event->process, &control->view);
}

static void view_changed(void *context, const rk_view *view) {
    sim_process *process = context;
    sim_check_view(process, view);
    rk_view_copy(&process->control.view, view);
    hand_over(process, &process->control.view_on_its_way, take_view);
}

static void take_status(const sim_event *event) {
    sim_control *control = &event->process->control;
    control->status_on_its_way = false;
    rk_member_set_status(control->member, &control->status);
    sim_sidecar_wake(event->process);
}

void sim_sidecar_publish(sim_process *process) {
    sim_control *control = &process->control;
    const rk_member_status *status = &process->data.recovery.status;
    if (memcmp((const char *)&control->status, (const char *)status, sizeof *status) != 0) {
        memcpy(&control->status, status, sizeof *status);
        hand_over(process, &control->status_on_its_way, take_status);
    }
}

static void advance(const sim_event *event);

static void wake_at(sim_process *process, int64_t time) {
    if (time < process->control.wake_at) {
        process->control.wake_at = time;
        sim_after(time - sim_now,
                  (sim_event){.run = advance, .process = process, .number = (uint64_t)time});
    }
}

static bool suspects_most(const rk_member *member) {
    return member->leading && member->leadership.minority != 0;
}

static void advance(const sim_event *event) {
    sim_process *process = event->process;
    sim_control *control = &process->control;
    if ((int64_t)event->number != control->wake_at) {
        return;
    }
    const sim_journal *journal = &process->data.journal;
    rk_progress progress = sim_restart_progress(process);
    progress.step = journal->committed.end ? journal->committed.step : journal->inherited.step;
    rk_member_progress(control->member, &progress);
    bool thawed =
        sim_now - control->advanced_at > sim_job.timeout && !suspects_most(control->member);
    int64_t time = rk_member_advance(control->member, sim_now);
    SIM_CHECK(!thawed || sim_job.scenario == SIM_ROUGH || !suspects_most(control->member),
              "%s takes its own freeze for the silence of others", process->name);
    control->advanced_at = sim_now;
    SIM_CHECK(time > sim_now, "%s would spin", process->name);
    control->wake_at = INT64_MAX;
    wake_at(process, time);
}

void sim_sidecar_wake(sim_process *process) {
    wake_at(process, sim_now);
}

void sim_sidecar_start(sim_process *process, const rk_identity *identity) {
    rk_member_config config = {.identity = *identity,
                               .index = process->pod->index,
                               .workers = sim_job.workers,
                               .processes = sim_job.processes,
                               .policy = {.verify_replay = sim_job.verify_replay,
                                          .replicas = sim_job.replicas,
                                          .min_workers = sim_job.min_workers,
                                          .has_checkpoint_dir = sim_job.has_disk},
                               .shrink_after_ms = sim_job.shrink_after,
                               .heartbeat_timeout_ms = sim_job.timeout,
                               .rejoin_timeout_ms = sim_job.rejoin_timeout,
                               .stall_timeout_ms = sim_job.stall_timeout};
    rk_member_actions actions = {.context = process,
                                 .dial = dial,
                                 .send = send_bytes,
                                 .hang_up = hang_up,
                                 .read_roster = read_roster,
                                 .write_roster = write_roster,
                                 .watch_pods = watch_pods,
                                 .scan_disk = scan_disk,
                                 .view_changed = view_changed};
    process->control.member = rk_member_create(&config, &actions, sim_now);
    process->control.view.incarnation = identity->incarnation;
    process->control.wake_at = INT64_MAX;
    sim_sidecar_wake(process);
}
