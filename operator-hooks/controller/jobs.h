/* Decides when the Jobs behind a Ring end, in place of their backoffLimit. */
#pragma once

#include "controller/pass.h"

/* Ends them if the Ring has failed, and any one whose pods fail by themselves too often. */
REKNIT_MUST_USE reknit_status rk_reconcile_jobs(rk_pass *pass, rk_error *error);
