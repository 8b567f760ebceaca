/* The job as one member sees it, in the JSON that `reknit status` and the status page's feed share.
 */
#pragma once

#include "base/json.h"
#include "telemetry/timeline.h"

/* Adds its members to `object`. Returns "slots", an array with an object for each slot. */
cJSON *rk_status_json_put(cJSON *object, const rk_view *view, const char *pod, rk_role role,
                          int slot);
