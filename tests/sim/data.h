/* A sidecar's data thread: it obeys the real recovery, and keeps the data links. */
#pragma once

#include "sim/process.h"

void sim_data_start(sim_process *process, uint64_t incarnation);
void sim_data_follow(sim_process *process, const rk_view *view);

/* Its peers notice a little later. */
void sim_data_close_links(sim_process *process);
void sim_data_reset_link(sim_process *process, uint32_t seat);

/* What arrives by transfer or from disk goes into the journal and recovery's state alike. */
void sim_data_add_entry(sim_data *data, uint64_t position, sim_entry entry);
void sim_data_add_shared(sim_data *data, const sim_checkpoint *from);
void sim_data_add_local(sim_data *data, uint32_t owner, sim_part local);

/* It has all that the plan gives it. */
void sim_data_go_live(sim_process *process);

/* Something has changed that may let this member, its trainer or its peers go on. */
void sim_data_stir(sim_process *process);
