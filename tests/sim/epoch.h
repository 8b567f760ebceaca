/* What the members of one epoch share: their data links, and what travels on them. */
#pragma once

#include "sim/process.h"

/* One call, as run in one epoch. The sets have a bit for each slot. */
typedef struct {
    sim_call call; /* of the first to begin */
    uint32_t ordinal;
    uint64_t common;
    uint8_t flags;
    uint32_t completed;
    uint64_t inputs[SIM_MAX_RANKS];
    sim_part locals[SIM_MAX_WORKERS];
    uint32_t begun;
    uint32_t entered[RK_ROUND_COMPLETE]; /* for each stage */
    uint32_t with_local;                 /* these three are the reports */
    uint32_t with_unreceived;
    uint32_t with_other_messages;
    uint32_t offered[SIM_MAX_WORKERS]; /* to each slot, the local parts that are sent */
    uint32_t kept[SIM_MAX_WORKERS];    /* and those that have come */
} sim_round;

struct sim_epoch {
    uint64_t number;
    sim_epoch *older;
    uint32_t amendment;
    uint64_t generation_began;
    uint32_t seated; /* these have a bit for each seat */
    uint32_t contributors;
    uint32_t dropped;
    sim_process *members[SIM_MAX_SEATS]; /* those that have paused for it, even if they left */
    uint32_t broken[SIM_MAX_SEATS];      /* for each seat, its links that have closed */
    sim_round rounds[SIM_MAX_CALLS];

    /* For the checks. */
    uint32_t paused;
    const sim_journal *reported[SIM_MAX_SEATS]; /* NULL for a newcomer */
    uint64_t settled;                           /* the calls that every contributor has completed */
    uint32_t held;
    int64_t handover_idle_at;
    int64_t swap_due_at;
    uint32_t with_state; /* the seats whose trainer had live state, or could load it */
    bool diverged;
    bool after_finalize;
    uint64_t history[SIM_MAX_CALLS]; /* the epoch in which each call ran */
};

void sim_epochs_begin(void);
sim_epoch *sim_epoch_of(const rk_roster *roster);

/* The store has taken a change of hand-over seats. */
void sim_epoch_amend(const rk_roster *old, const rk_roster *next);

/* The most calls that this epoch or an earlier one of its generation has settled. */
uint64_t sim_epoch_settled(const sim_epoch *epoch);

/* Whether bytes from `seat` reach this member now. */
bool sim_epoch_flows(const sim_process *to, uint32_t seat);
