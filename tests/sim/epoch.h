/* What the members of one epoch share: their data links, and what travels on them. */
#pragma once

#include "sim/process.h"

/* One call, as run in one epoch. The sets have a bit for each slot. */
typedef struct {
    sim_call call; /* of the first to begin */
    uint64_t inputs[SIM_MAX_WORKERS];
    uint64_t locals[SIM_MAX_WORKERS];
    uint32_t entered[SIM_CLOSING + 1]; /* for each stage */
} sim_round;

struct sim_epoch {
    uint64_t number;
    sim_epoch *older;
    uint32_t seated;
    sim_process *members[SIM_MAX_WORKERS]; /* those that have paused for it, even if they left */
    uint32_t broken[SIM_MAX_WORKERS];      /* for each slot, its links that have closed */
    sim_round rounds[SIM_MAX_CALLS];

    /* For checks.c. */
    uint32_t paused;
    const sim_journal *reported[SIM_MAX_WORKERS]; /* NULL for a newcomer */
    bool after_finalize;
    uint64_t history[SIM_MAX_CALLS]; /* the epoch in which each call ran */
};

void sim_epochs_begin(void);
sim_epoch *sim_epoch_of(const rk_roster *roster);

/* Whether bytes from `slot` reach this member now. */
bool sim_epoch_flows(const sim_process *to, uint32_t slot);
