/* A sidecar's data thread: it obeys the real ledger, and keeps the data links. */
#pragma once

#include "sim/process.h"

void sim_data_start(sim_process *process, uint64_t incarnation);
void sim_data_follow(sim_process *process, const rk_view *view);

/* Its peers notice a little later. */
void sim_data_close_links(sim_process *process);
void sim_data_reset_link(sim_process *process, uint32_t slot);

/* Something has changed that may let this member, its trainer or its peers go on. */
void sim_data_stir(sim_process *process);
