/* Brings the cluster in line with one Ring. Any number of operators may do so at once. */
#pragma once

#include "common/api.h"
#include "controller/taints.h"

typedef struct {
    rk_taints *terminating;
    rk_taints *unreachable;
} rk_node_taints;

/* `quiet_ms` is the time since the Ring or its pods last gave cause to look. Sets `*again` if
 * something is left to do once more time has passed. */
REKNIT_MUST_USE reknit_status rk_reconcile(const rk_api *api, const rk_node_taints *taints,
                                           const char *ring_name, int64_t quiet_ms, bool *again,
                                           rk_error *error);
