/* Which faults are injected, when, and where. */
#pragma once

#include "sim/process.h"

/* Moments that are too short for a fault at a random time to hit often. */
typedef enum {
    SIM_AT_RESULT,
    SIM_AT_STEPS_END, /* a trainer computes, and its next call is a checkpoint but not the first */
    SIM_AT_CHECKPOINT,
    SIM_AT_COMMIT,
    SIM_AT_FINALIZE,
    SIM_AT_WRITE,
    SIM_AT_PAUSE,
    SIM_AT_TRANSFER,
    SIM_AT_REPLAY,
    SIM_AT_HOLD,
    SIM_AT_NEW_ROLE, /* into a hand-over seat, or out of one */
    SIM_AT_PARTING,  /* the ring has trained on, and a retiring member is still there */
    SIM_AT_SAVE,
    SIM_AT_SAVED,
    SIM_AT_ROLLBACK,
    SIM_AT_LENDING,
    SIM_AT_SECOND_SETUP,
    SIM_MOMENTS
} sim_moment;

void sim_faults_begin(void);

/* At once, whatever the scenario. */
void sim_faults_inject(const char *name, sim_process *victim);

/* A fault that is armed for this moment fires just after it. */
void sim_faults_moment(sim_process *process, sim_moment moment);
