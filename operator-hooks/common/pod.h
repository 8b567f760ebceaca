/* The parts of a pod, or of the template of one, that Reknit reads or adds. */
#pragma once

#include "base/json.h"
#include "config/settings.h"

#define RK_SIDECAR_NAME "reknit"
#define RK_SHARED_VOLUME "reknit-shared"
#define RK_CREDENTIALS_VOLUME "reknit-credentials"
#define RK_SHARED_DIR "/reknit"

/* The value of reknit.dev/`name` on any object, or NULL. */
const char *rk_annotation(const cJSON *object, const char *name);

/* NULL if there is no such container. */
cJSON *rk_pod_trainer(const cJSON *pod, const rk_settings *settings);
