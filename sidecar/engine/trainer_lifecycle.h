/* Whether a trainer may join, and what follows when it ends. */
#pragma once

#include "engine/drain.h"
#include "engine/local_ranks.h"

/* The trainer's connection has closed. */
void rk_lifecycle_on_death(rk_local_ranks *ranks, rk_local_rank *trainer);

/* These turn a request into its reply. They return false to be asked again later. */
bool rk_lifecycle_on_join(rk_local_ranks *ranks, rk_local_rank *trainer, rk_packet *packet);
bool rk_lifecycle_on_exit(rk_local_ranks *ranks, rk_drain *drain, rk_local_rank *trainer,
                          rk_packet *packet);
