/* A trainer, and the part of the sidecar that answers its calls. */
#pragma once

#include "sim/process.h"

void sim_trainer_start(sim_process *process);

/* Ends this run of the trainer, and starts another. */
void sim_trainer_restart(sim_process *process);

/* Its member has no slot any more. Under a notice with a deadline, it is not started again. */
void sim_trainer_dismiss(sim_process *process);

/* Ends it, and never starts another. The pod stays until the job fails. */
void sim_trainer_withhold(sim_process *process);

/* Answers the trainer's call, if recovery allows. */
void sim_trainer_serve(sim_process *process);
