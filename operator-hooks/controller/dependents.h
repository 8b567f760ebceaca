/* The objects that the controller makes for each Ring. No I/O. */
#pragma once

#include "common/ring.h"

/* The caller deletes these. The Secret has new credentials each time. */
REKNIT_MUST_USE reknit_status rk_ring_secret(const cJSON *ring, cJSON **secret, rk_error *error);
cJSON *rk_ring_role(const cJSON *ring);
cJSON *rk_ring_role_binding(const cJSON *ring, const char *service_account);
