/* A Job counts a preempted pod as a failure. So its own limits are lifted, and the operator applies
 * the limit that the user gave to those pods alone that fail by themselves. No I/O. */
#pragma once

#include "base/json.h"

/* For a Job that is being made or, with `stored`, changed. A second call changes nothing. */
void rk_backoff_limit_lift(cJSON *job, const cJSON *stored);

/* How many failures the user allows the Job. INT32_MAX if no limit was lifted. */
int64_t rk_backoff_limit_wanted(const cJSON *job);
