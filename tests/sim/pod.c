#include "sim/pod.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/network.h"
#include "sim/sidecar.h"
#include "sim/store.h"
#include "sim/trainer.h"

sim_cluster_state sim_cluster;

sim_process *sim_process_of(uint64_t incarnation) {
    for (uint32_t i = 0; incarnation != 0 && i < sim_cluster.process_count; i++) {
        if (sim_cluster.processes[i]->control.view.incarnation == incarnation) {
            return sim_cluster.processes[i];
        }
    }
    return NULL;
}

sim_pod *sim_pod_at(const char *host) {
    unsigned long address = strtoul(strrchr(host, '.') + 1, NULL, 10);
    uint32_t i = sim_cluster.pod_count - 1;
    while (sim_cluster.pods[i].address != address) {
        i--;
    }
    return &sim_cluster.pods[i];
}

void sim_pod_uid(const sim_pod *pod, char *uid) {
    snprintf(uid, RK_UID_SIZE, "uid-%03" PRIu32, pod->number);
}

static void start_sidecar(const sim_event *event) {
    sim_pod *pod = event->item;
    if (pod->gone) {
        return;
    }
    RK_ASSERT(sim_cluster.process_count < SIM_MAX_PROCESSES);
    sim_process *process = sim_allocate(sizeof *process);
    sim_cluster.processes[sim_cluster.process_count++] = process;
    process->pod = pod;
    process->impaired = pod->unlisted_at != INT64_MAX;
    pod->process = process;
    snprintf(process->name, sizeof process->name, "pod-%" PRIu32, pod->number);

    rk_identity identity = {.incarnation = sim_random() | 1};
    sim_pod_uid(pod, identity.pod_uid);
    snprintf(identity.pod, sizeof identity.pod, "%s", process->name);
    snprintf(identity.node, sizeof identity.node, "node-%" PRIu32, pod->node);
    snprintf(identity.host, sizeof identity.host, "192.0.2.%" PRIu32, pod->address);
    SIM_TRACE(process->name, "sidecar starts on %s at %s", identity.node, identity.host);
    sim_sidecar_start(process, &identity);
    sim_data_start(process, identity.incarnation);
    sim_trainers_begin(process);
}

static sim_pod *create_pod(int index, bool late) {
    sim_pod *pod = &sim_cluster.pods[sim_cluster.pod_count];
    *pod = (sim_pod){.number = sim_cluster.pod_count,
                     .address = sim_cluster.pod_count,
                     .node = sim_below(sim_job.nodes),
                     .index = index,
                     .restarts_containers = sim_one_in(2),
                     .created_at = sim_now,
                     .unlisted_at = INT64_MAX};
    sim_cluster.pod_count++;
    if (sim_job.scenario == SIM_ROUGH && sim_one_in(sim_now == 0 ? 300 : 12)) {
        sim_cover("wrong environment");
        pod->wrong_environment = sim_truth.wrong_environment = true;
    }
    pod->wrong_setup = sim_job.scenario == SIM_ROUGH && sim_one_in(sim_now == 0 ? 100 : 20);
    sim_store_pods_changed();
    int64_t delay = late ? sim_between(0, 8 * sim_job.timeout) : sim_delay(50, sim_job.timeout);
    sim_truth_disturb(delay);
    sim_after(delay, (sim_event){.run = start_sidecar, .item = pod});
    return pod;
}

static void create_replacement(const sim_event *event) {
    const sim_pod *lost = event->item;
    if (sim_cluster.pod_count == SIM_MAX_PODS) {
        sim_truth.withheld = true;
        return;
    }
    sim_pod *pod = create_pod(lost->index, false);
    if (lost->gone && sim_one_in(2)) {
        sim_cover("address reused");
        pod->address = lost->address;
    }
}

void sim_pod_replace(sim_pod *pod) {
    if (pod->replaced) {
        return;
    }
    pod->replaced = true;
    if (sim_job.scenario == SIM_ROUGH && sim_one_in(25)) {
        sim_cover("replacement withheld");
        SIM_TRACE("cluster", "will not replace pod-%" PRIu32, pod->number);
        sim_truth.withheld = true;
        return;
    }
    int64_t delay = sim_one_in(2) ? sim_below(50) : sim_between(0, 4 * sim_job.timeout);
    sim_truth_disturb(delay);
    sim_after(delay, (sim_event){.run = create_replacement, .item = pod});
}

static void announce(const sim_event *event) {
    (void)event;
    sim_store_pods_changed();
}

/* Returns false if that was arranged before. */
static bool unlist(sim_pod *pod, int64_t delay) {
    if (pod->unlisted_at != INT64_MAX) {
        return false;
    }
    pod->unlisted_at = sim_now + delay;
    sim_after(delay, (sim_event){.run = announce});
    return true;
}

static void kill_sidecar(sim_pod *pod, bool sockets_close) {
    sim_process *process = pod->process;
    if (process && !process->dead) {
        SIM_TRACE(process->name, "sidecar ends");
        process->dead = process->impaired = true;
        if (sockets_close) {
            sim_network_close_all(process);
            sim_data_close_links(process);
        }
    }
}

static void end_pod(const sim_event *event) {
    sim_pod *pod = event->item;
    kill_sidecar(pod, true);
    pod->gone = true;
    pod->silent |= sim_one_in(3);
    if (unlist(pod, sim_delay(100, 2 * sim_job.timeout)) && event->number) {
        sim_pod_replace(pod);
    }
}

void sim_pod_delete(sim_pod *pod) {
    end_pod(&(sim_event){.item = pod, .number = true});
}

void sim_pod_delete_after(sim_pod *pod, int64_t delay) {
    sim_truth_disturb(delay);
    sim_after(delay, (sim_event){.run = end_pod, .item = pod, .number = true});
}

void sim_pod_delete_by_force(sim_pod *pod, int64_t linger) {
    pod->process->impaired = true;
    sim_truth_disturb(linger);
    sim_after(linger, (sim_event){.run = end_pod, .item = pod});
    if (unlist(pod, 0)) {
        sim_pod_replace(pod);
    }
}

void sim_pod_power_off(sim_pod *pod) {
    kill_sidecar(pod, false);
    pod->gone = pod->silent = true;
    if (unlist(pod, 10 * sim_job.rejoin_timeout)) {
        sim_pod_replace(pod);
    }
}

void sim_pod_restart_sidecar(sim_pod *pod) {
    kill_sidecar(pod, true);
    int64_t delay = sim_delay(100, 3 * sim_job.timeout);
    sim_truth_disturb(delay);
    sim_after(delay, (sim_event){.run = start_sidecar, .item = pod});
}

void sim_pod_finish(sim_pod *pod, bool success) {
    /* As a Job has a limit on its retries. */
    bool retry = !success && !rk_roster_ended(sim_store_roster());
    if (retry && ++sim_cluster.failed_pods > sim_job.workers) {
        retry = false;
        sim_truth.withheld = true;
    }
    sim_after(sim_delay(20, sim_job.timeout),
              (sim_event){.run = end_pod, .item = pod, .number = retry});
}

void sim_cluster_begin(void) {
    sim_cluster = (sim_cluster_state){0};
    for (uint32_t i = 0; i < sim_job.workers + sim_job.extra_pods; i++) {
        create_pod(sim_job.indexed ? (int)i : RK_NO_SLOT, i < sim_job.late_pods);
    }
}

void sim_cluster_end(void) {
    for (uint32_t i = 0; i < sim_cluster.process_count; i++) {
        sim_process *process = sim_cluster.processes[i];
        rk_member_destroy(process->control.member);
        rk_view_free(&process->control.view);
        rk_view_free(&process->data.view);
        rk_plan_free(&process->data.round.replication);
    }
}
