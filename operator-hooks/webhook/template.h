/* What a pod, or the template of one, asks of Reknit. */
#pragma once

#include "common/pod.h"

/* Reads the annotations. Where they are silent on memory or cpu, the resources of a declared
 * sidecar count, and on processes, the trainer's GPUs. INVALID if they are wrong, or if they enable
 * a pod that cannot take a sidecar. */
REKNIT_MUST_USE reknit_status rk_template_read(const cJSON *pod, rk_settings *settings,
                                               rk_error *error);

/* Whether it asks for whole GPUs, MIG devices or devices by claim. */
bool rk_trainer_may_have_gpus(const cJSON *trainer);

/* INVALID if the trainer may get several GPUs, and nothing tells how many processes to run. */
REKNIT_MUST_USE reknit_status rk_template_check_devices(const cJSON *pod,
                                                        const rk_settings *settings,
                                                        rk_error *error);
