/* A pod's trainers, and the part of the sidecar that answers their calls. */
#pragma once

#include "sim/process.h"

/* The sidecar has started. */
void sim_trainers_begin(sim_process *process);

void sim_trainer_start(sim_trainer *trainer);

/* Ends it, and never starts another. The pod stays until the job fails. */
void sim_trainer_withhold(sim_trainer *trainer);

/* Ends this run of each trainer, and starts another. */
void sim_trainers_restart(sim_process *process);

/* Their member has no slot any more. Under a notice with a deadline, they are not started again. */
void sim_trainers_dismiss(sim_process *process);

/* Ends them all for good. The caller ends the pod. */
void sim_trainers_end(sim_process *process);

bool sim_trainers_have_loaded(const sim_process *process);
sim_trainer *sim_any_trainer(sim_process *process);

/* Answers the trainers' calls, if recovery allows. */
void sim_trainers_serve(sim_process *process);

/* The member asks for a rollback. */
void sim_diverge(sim_process *process, const char *reason);

/* Runs the event after the delay, with the trainer as its item. */
void sim_trainer_later(sim_trainer *trainer, int64_t delay, void (*run)(const sim_event *));

/* NULL if that run of the trainer has ended since. */
sim_trainer *sim_trainer_of(const sim_event *event);
