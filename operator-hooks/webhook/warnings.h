/* Warnings about what is allowed, but will hurt at the first preemption. */
#pragma once

#include "base/json.h"
#include "config/settings.h"

/* `job` is a Job, or the template of one. */
void rk_warn_of_backoff(cJSON *response, const cJSON *job);

/* `pod` is a pod, or the template of one. `workers` is 0 if it is not known. */
void rk_warn_of_pod(cJSON *response, const cJSON *pod, const rk_settings *settings,
                    int64_t workers);
