/* Tells a job which of its nodes are about to terminate, in its Ring's spec.doomedNodes. */
#pragma once

#include "common/api.h"
#include "controller/taints.h"

/* Writes only what has changed, since each write costs the job's leader a compare-and-swap. Sets
 * `*again` if `taints` is behind the cluster, and so may never report the next change. */
REKNIT_MUST_USE reknit_status rk_publish_terminating_nodes(const rk_api *api, rk_taints *taints,
                                                           const cJSON *ring, const cJSON *pods,
                                                           bool *again, rk_error *error);
