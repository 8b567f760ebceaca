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
bool rk_lifecycle_on_watch(rk_local_ranks *ranks, const rk_drain *drain, rk_packet *packet);

/* Shortens a poll's timeout to when a watch is to be answered. */
int64_t rk_lifecycle_watch_timeout(const rk_local_ranks *ranks, int64_t timeout_ms);

/* Ends the trainers that the leader has found to hang. */
void rk_lifecycle_end_hung(rk_local_ranks *ranks, rk_events *events);
