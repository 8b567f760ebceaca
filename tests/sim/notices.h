/* Preemption: a pod is warned, itself or through the list of pods, and may then be taken away. */
#pragma once

#include "sim/process.h"

/* The pod ends after `time`, or soon after its member has left the job. */
void sim_notice_with_deadline(sim_pod *pod, int64_t time);

/* A notice with no deadline, such as a taint. */
void sim_notice_warn(sim_pod *pod);

void sim_notice_withdraw(sim_pod *pod, int64_t delay);

/* What a list of pods that was made at this time shows. */
rk_notice sim_notice_listed(const sim_pod *pod, int64_t as_of);

/* The process's recovery has followed a view. */
void sim_notice_heed(sim_process *process);
