/* Turns what a coordinator's trainers have answered into its ballot. */
#pragma once

#include "nccl/coordinator.h"

/* Sets *due if the ballot is to be cast now. By then the coordinator holds all that it needs to
 * journal the calls that the ballot is for. */
REKNIT_MUST_USE reknit_status rk_ballot_fill(rk_nccl_coordinator *coordinator, bool *due,
                                             rk_error *error);
