/* Watches all Rings and their pods, and reconciles each Ring when it starts and after changes. */
#pragma once

#include "base/status.h"

typedef struct rk_controller rk_controller;

/* `account` is as for rk_kube_open. */
REKNIT_MUST_USE reknit_status rk_controller_start(const char *account, rk_controller **controller,
                                                  rk_error *error);

/* Accepts NULL. */
void rk_controller_stop(rk_controller *controller);
