/* What a pod, or the template of one, asks of Reknit. */
#pragma once

#include "common/pod.h"

/* Reads the annotations. Where they are silent on memory or cpu, the resources of a declared
 * sidecar count, and on processes, the trainer's GPUs. INVALID if they are wrong, or if they enable
 * a pod that cannot take a sidecar. */
REKNIT_MUST_USE reknit_status rk_template_read(const cJSON *pod, rk_settings *settings,
                                               rk_error *error);
