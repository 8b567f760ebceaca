/* The cluster: it starts pods, ends them, and replaces them. */
#pragma once

#include "sim/process.h"

typedef struct {
    sim_pod pods[SIM_MAX_PODS];
    uint32_t pod_count;
    sim_process *processes[SIM_MAX_PROCESSES];
    uint32_t process_count;
    uint32_t failed_pods;
} sim_cluster_state;

extern sim_cluster_state sim_cluster;

void sim_cluster_begin(void);
void sim_cluster_end(void);

/* The process that has this incarnation now, dead or alive, or NULL. */
sim_process *sim_process_of(uint64_t incarnation);

/* The newest pod at an address. */
sim_pod *sim_pod_at(const char *host);

void sim_pod_uid(const sim_pod *pod, char *uid);

/* Once for each pod, after a while. */
void sim_pod_replace(sim_pod *pod);

/* These four lose the pod, and have it replaced. */
void sim_pod_delete(sim_pod *pod);
void sim_pod_delete_after(sim_pod *pod, int64_t delay);
void sim_pod_delete_by_force(sim_pod *pod, int64_t linger);
void sim_pod_power_off(sim_pod *pod);

void sim_pod_restart_sidecar(sim_pod *pod);

/* The trainer has exited for good, so the pod soon ends. */
void sim_pod_finish(sim_pod *pod, bool success);
