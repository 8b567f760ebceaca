/* Keeps a drain or an autoscaler from evicting all of a job's workers at once. */
#pragma once

#include "controller/pass.h"

/* Gives a Ring of several workers a PodDisruptionBudget until it ends, unless another budget
 * selects its pods: Kubernetes refuses every eviction of a pod that has two. */
REKNIT_MUST_USE reknit_status rk_reconcile_disruption_budget(const rk_pass *pass, rk_error *error);
