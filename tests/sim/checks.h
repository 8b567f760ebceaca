/* The design's promises, held against what really happened. */
#pragma once

#include "sim/process.h"

/* What the simulator knows, and the members can only guess. */
typedef struct {
    int64_t calm_at;      /* when the job should have got over every fault so far */
    int64_t disturbed_ms; /* the time before calm_at that faults account for */
    uint32_t faults;
    bool withheld; /* a pod or a trainer never comes back */
    bool wrong_environment;
    bool local_part_lost;
    bool results_lost;
} sim_ground_truth;

extern sim_ground_truth sim_truth;

void sim_checks_begin(void);

/* A fault, or the wait for a pod or a trainer, lasts this long from now. */
void sim_truth_disturb(int64_t duration);

void sim_check_event(const sim_process *process);
void sim_check_write(const rk_roster *old, const rk_roster *next, const sim_process *writer);
void sim_check_view(const sim_process *process, const rk_view *view);
void sim_check_pause(const sim_process *process);
void sim_check_live(const sim_process *process);

/* Its trainer's call of finalize begins, and returns. */
void sim_check_finalize(const sim_process *process);
void sim_check_model(const sim_process *process);

void sim_check_end(void);
