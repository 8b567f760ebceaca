/* Calls that run live. None completes anywhere before it has begun everywhere, in one epoch. */
#pragma once

#include "sim/process.h"

/* Begins the call at which the process's trainer stands. */
void sim_call_begin(sim_process *process);

/* The slots whose local parts this slot keeps a copy of. */
uint32_t sim_replicas_held_by(const rk_roster *roster, uint32_t slot);

bool sim_call_can_move(const sim_process *process);

/* Takes the call in flight one stage, or one local part, further. */
void sim_call_move(sim_process *process);
