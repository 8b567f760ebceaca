/* The parts of a pod, or of the template of one, that Reknit reads or adds. */
#pragma once

#include "base/json.h"
#include "config/settings.h"

#define RK_SIDECAR_NAME "reknit"
#define RK_SHARED_VOLUME "reknit-shared"
#define RK_CREDENTIALS_VOLUME "reknit-credentials"
#define RK_ACCOUNT_VOLUME "reknit-account"
#define RK_SHARED_DIR "/reknit"

/* The paths of a pod's two arrays of container statuses. */
#define RK_CONTAINER_STATUSES RK_TEXTS("status.initContainerStatuses", "status.containerStatuses")

/* The value of reknit.dev/`name` on any object, or NULL. */
const char *rk_annotation(const cJSON *object, const char *name);

/* The container that the settings name, or else kubectl's default container, or else the first that
 * is no known proxy. NULL if there is none. */
cJSON *rk_pod_trainer(const cJSON *pod, const rk_settings *settings);
