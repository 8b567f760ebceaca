/* The roster's store, with compare-and-swap, and the list of pods. */
#pragma once

#include "sim/process.h"

void sim_store_begin(void);
void sim_store_end(void);

const rk_roster *sim_store_roster(void);

/* As it was written, or NULL. */
const rk_roster *sim_store_revision(uint64_t revision);

void sim_store_read(sim_process *process);
void sim_store_write(sim_process *process, const rk_roster *roster);
void sim_store_watch(sim_process *process, bool wanted);
void sim_store_pods_changed(void);

/* For all pods. A pod's own outage is its store_down_until. */
void sim_store_down_until(int64_t time);

/* Requests are slow or fail, and a failed write may be applied, at once or later. */
void sim_store_unreliable_until(int64_t time);

/* Changes the version alone, as when the operator writes the Ring's spec. */
void sim_store_touch(void);
