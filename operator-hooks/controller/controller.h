/* Watches Rings, their pods, nodes and disruption budgets, and reconciles each Ring at the start
 * and after changes. */
#pragma once

#include "base/status.h"

typedef struct rk_controller rk_controller;

/* `account` is as for rk_kube_open, and `extra_taints` as for rk_taints_new_terminating. */
REKNIT_MUST_USE reknit_status rk_controller_start(const char *account,
                                                  const char *const *extra_taints,
                                                  rk_controller **controller, rk_error *error);

/* Accepts NULL. */
void rk_controller_stop(rk_controller *controller);
