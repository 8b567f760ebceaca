/* Shows on the Ring what only its pods' status tells, and would go with them. */
#pragma once

#include "controller/pass.h"

bool rk_pod_is_unschedulable(const cJSON *pod);

/* Whether one of its containers has failed, and waits to be started again. */
bool rk_pod_is_restarting(const cJSON *pod);

/* Records why a pod fits no node, and the last lines of the trainer that made the job fail. */
REKNIT_MUST_USE reknit_status rk_report_pod_problems(const rk_pass *pass, rk_error *error);
