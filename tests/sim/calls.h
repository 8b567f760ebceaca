/* Calls that run live. None completes anywhere before it has begun everywhere, in one epoch. */
#pragma once

#include "sim/process.h"

/* Begins the call at which the process's trainers stand. */
void sim_call_begin(sim_process *process);

/* The slots whose local parts this slot keeps a copy of. */
uint32_t sim_replicas_held_by(const rk_roster *roster, uint32_t slot);

/* Some trainer has loaded or passed a checkpoint, which sets the member's timer. */
void sim_call_restart_timer(sim_process *process, rk_route way);

/* As a journal does that is short of room. */
void sim_evict_results(sim_process *process);

/* A call is in flight, and has not failed. */
bool sim_call_is_running(const sim_process *process);

bool sim_call_can_move(const sim_process *process);

/* Takes the call in flight one stage, or one local part, further. */
void sim_call_move(sim_process *process);
