/* Questions to the sidecar that serves a directory. */
#pragma once

#include <cjson/cJSON.h>

#include "base/status.h"

/* OK if its socket accepts. */
REKNIT_MUST_USE reknit_status rk_query_ready(const char *directory, rk_error *error);

/* The caller deletes `state`. A sidecar that is stopped or stuck fails this in two seconds. */
REKNIT_MUST_USE reknit_status rk_query_state(const char *directory, cJSON **state, rk_error *error);

/* "" and 0 for what `object` lacks. */
const char *rk_state_text(const cJSON *object, const char *key);
int64_t rk_state_number(const cJSON *object, const char *key);
