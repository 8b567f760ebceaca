/* The objects that the controller makes for each Ring. No I/O. */
#pragma once

#include "common/ring.h"

/* The caller deletes these. The Secret has new credentials each time. */
REKNIT_MUST_USE reknit_status rk_ring_secret(const cJSON *ring, cJSON **secret, rk_error *error);
cJSON *rk_ring_role(const cJSON *ring);
cJSON *rk_ring_role_binding(const cJSON *ring);
cJSON *rk_ring_account(const cJSON *ring);
cJSON *rk_ring_token(const cJSON *ring);
cJSON *rk_ring_disruption_budget(const cJSON *ring);
