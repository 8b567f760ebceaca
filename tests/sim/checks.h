/* The design's promises, held against what really happened. */
#pragma once

#include "sim/epoch.h"

enum {
    SIM_MAX_EPOCHS = 256
};

/* What the simulator knows, and the members can only guess. */
typedef struct {
    int64_t calm_at;      /* when the job should have got over every fault so far */
    int64_t disturbed_ms; /* the time before calm_at that faults account for */
    uint32_t faults;
    uint32_t notices;
    uint32_t writes; /* but for those that only show figures */
    bool finalized;  /* by every rank of some epoch */
    uint32_t divergences;
    uint64_t refused_in_generation;    /* the last whose saved step a trainer could not repeat */
    uint64_t rolled_back_to;           /* the furthest position */
    uint32_t rollbacks;                /* since the first to that one */
    uint32_t rollbacks_for_divergence; /* to the checkpoint of the last one */
    bool withheld;                     /* a pod or a trainer never comes back */
    bool wrong_environment;
    bool wrong_program; /* a process makes another call than its neighbours, or leaves a message */
    bool disk_damaged;
    bool disk_pruned; /* by a ring that had been replaced */
    bool disk_was_empty;
    bool ample_notice;    /* the only fault so far is a notice to a ring that was at work */
    bool unplanned_loss;  /* a member that trained has gone without leaving at a checkpoint */
    bool network_outage;  /* of a mild scenario, in which a member may be evicted for it */
    uint32_t crash_loops; /* containers that the trainers' deaths have used up */
    uint32_t pods_killed_by_step;
    bool local_part_lost;
    bool inexact; /* the job has trained without a slot, or a slot without its local part */
} sim_ground_truth;

extern sim_ground_truth sim_truth;

/* checks.c: what members and trainers do. */

void sim_checks_begin(void);

/* A fault, or the wait for a pod or a trainer, lasts this long from now. */
void sim_truth_disturb(int64_t duration);

void sim_check_event(const sim_process *process);
void sim_check_view(const sim_process *process, const rk_view *view);
void sim_check_pause(const sim_process *process);
void sim_check_live(const sim_process *process);

/* It calls finalize, or returns from it. */
void sim_check_model(const sim_trainer *trainer);

void sim_check_end(void);

/* check_round.c: the flags that a member puts on a call, and what holds when it completes one. */

void sim_check_flags(const sim_process *process, rk_call_kind kind, rk_round_requests requests,
                     uint8_t flags);
void sim_check_round(const sim_process *process, const sim_round *round);

/* check_roster.c: what leaders write. */

void sim_check_write(const rk_roster *old, const rk_roster *next, const sim_process *writer);

bool sim_a_spare_waits(void);

/* A call has completed in this epoch. */
void sim_check_handover_seats(sim_epoch *epoch, rk_call_kind kind);

/* The pod is about to be taken away, as its notice said. */
void sim_check_deadline(const sim_pod *pod);

/* check_recovery.c: no rollback or failure without a true reason. */

/* What the journals themselves showed as their members paused for an epoch. */
typedef struct {
    const sim_journal *furthest;
    bool state_lost;
    bool local_part_lost;
    bool results_lost;
    bool diverged;
    bool only_retired;           /* no member that trains has the state */
    bool trainers_lost;          /* the checkpoint is a boundary, and no trainer can lend */
    const sim_checkpoint *image; /* the newest that a member that trains has, if there is one */
} sim_losses;

/* None, until every member has paused. */
sim_losses sim_judge_losses(const sim_epoch *epoch);

void sim_check_rollback(const rk_roster *old, const rk_roster *next);
void sim_check_failure(const rk_roster *roster, const char *reason);
