/* Trainers that crash or hang, and what the real restart policy does about them. */
#pragma once

#include "sim/process.h"

void sim_restart_begin(void);

/* Faults. A step is the victim's next, and is the same for every later trainer of its rank. */
void sim_restart_hang(sim_process *victim, int64_t duration);
void sim_restart_slow_step(sim_process *victim, int64_t duration);
void sim_restart_spoil_container(sim_process *victim, int64_t duration);
void sim_restart_spoil_pod(sim_process *victim, int64_t duration);
void sim_restart_fatal_step(sim_process *victim, int64_t duration);
void sim_restart_pod_killing_step(sim_process *victim, int64_t duration);
void sim_restart_ring_killing_step(sim_process *victim, int64_t duration);

void sim_restart_crash(sim_trainer *trainer, bool hung);

/* The trainer has had an answer. This may add to the time that it now takes. */
void sim_restart_before_computing(sim_trainer *trainer);

/* The trainer is about to call. False if it has died instead. */
bool sim_restart_survives(sim_trainer *trainer);

/* The trainer is back from finalize. True if it then fails. */
bool sim_restart_fails_late(sim_process *process);

/* Ends a trainer that hangs, and takes the next step for one that is dead. */
void sim_restart_serve(sim_process *process);

rk_progress sim_restart_progress(const sim_process *process);
