/* Warnings about what is allowed, but will hurt at the first preemption. */
#pragma once

#include "base/json.h"
#include "config/settings.h"

/* `job` is a workload, or the template of a Job. */
void rk_warn_of_job(cJSON *response, const cJSON *job, const rk_settings *settings);

/* What is said of its Jobs goes to its controller, where no user sees it. */
void rk_warn_of_job_set(cJSON *response, const cJSON *set);

/* `set` is a LeaderWorkerSet. */
void rk_warn_of_group_restarts(cJSON *response, const cJSON *set);

/* `pod` is a pod, or the template of one. `workers` is 0 if it is not known. */
void rk_warn_of_pod(cJSON *response, const cJSON *pod, const rk_settings *settings,
                    int64_t workers);
