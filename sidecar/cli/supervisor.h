/* What stands in for Kubernetes under `reknit run`: it replaces lost workers until the job ends. */
#pragma once

#include "cli/worker.h"

/* Sets the exit code of a job that finished or was interrupted. Any other end is a failure, with
 * the reason. Either way, no worker is left. `signals` is from rk_signals_open. */
REKNIT_MUST_USE reknit_status rk_supervise(const rk_local_job *job, int signals, int *exit_code,
                                           rk_error *error);
