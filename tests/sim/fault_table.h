/* The faults that can be injected. faults.c chooses among them. */
#pragma once

#include "sim/process.h"

/* On what terms a fault may be injected in a mild scenario. */
typedef enum {
    SIM_HARMLESS,
    SIM_STORE_TROUBLE,
    SIM_TAINT,  /* these four are injected in a planned scenario too */
    SIM_NOTICE, /* as a loss */
    SIM_NODE_NOTICE,
    SIM_TOTAL_NOTICE,   /* if there is a disk, and the ring is at work */
    SIM_LOSS,           /* if enough copies of all state remain */
    SIM_NODE_LOSS,      /* the same, for each pod on the node */
    SIM_TOTAL_LOSS,     /* if the disk has a checkpoint */
    SIM_STALL,          /* if it is short, and far from any other */
    SIM_LINK_FAILURE,   /* if it is long after any other fault */
    SIM_LONG_STALL,     /* as a loss, if the others are a majority and nothing else goes wrong */
    SIM_NETWORK_OUTAGE, /* if nothing else goes wrong; it may cost members, but never the job */
    SIM_ALONE,          /* if no other fault follows */
    SIM_LOSS_ALONE,     /* the same, and as a loss unless a spare waits */
    SIM_ROUGH_ONLY,
} sim_severity;

typedef struct {
    const char *name;
    void (*inject)(sim_process *victim, int64_t duration);
    sim_severity severity;
} sim_fault;

/* Any one, or only a notice. */
const sim_fault *sim_fault_draw(bool notice);

const sim_fault *sim_fault_named(const char *name);
