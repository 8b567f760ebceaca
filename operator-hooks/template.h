/* What a pod, or the template of one, asks of Reknit. */
#pragma once

#include "config/settings.h"
#include "kube/json.h"

#define RK_SIDECAR_NAME "reknit"
#define RK_SHARED_VOLUME "reknit-shared"
#define RK_SHARED_DIR "/reknit"

/* The value of reknit.dev/`name` on any object, or NULL. */
const char *rk_annotation(const cJSON *object, const char *name);

/* Reads the annotations. Where they are silent on memory or cpu, the resources of a declared
 * sidecar count, and on processes, the trainer's GPUs. INVALID if they are wrong, or if they enable
 * a pod that cannot take a sidecar. */
REKNIT_MUST_USE reknit_status rk_template_read(const cJSON *pod, rk_settings *settings,
                                               rk_error *error);

/* NULL if there is no such container. */
cJSON *rk_template_trainer(const cJSON *pod, const rk_settings *settings);
