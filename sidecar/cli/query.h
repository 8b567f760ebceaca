/* Questions to the sidecar that serves a directory. */
#pragma once

#include "base/json.h"
#include "base/status.h"

/* OK if its socket accepts. */
REKNIT_MUST_USE reknit_status rk_query_ready(const char *directory, rk_error *error);

/* The caller deletes `state`. A sidecar that is stopped or stuck fails this in two seconds. */
REKNIT_MUST_USE reknit_status rk_query_state(const char *directory, cJSON **state, rk_error *error);
