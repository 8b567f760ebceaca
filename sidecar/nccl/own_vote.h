/* Turns what a coordinator's trainers have answered into its vote. */
#pragma once

#include "nccl/coordinator.h"

/* Sets *due if the vote is to be cast now. By then the coordinator holds all that it needs to log
 * the calls that the vote is for. */
REKNIT_MUST_USE reknit_status rk_own_vote_fill(rk_nccl_coordinator *coordinator, bool *due,
                                               rk_error *error);
