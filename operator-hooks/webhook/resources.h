/* The sidecar's requests and limits. No I/O. */
#pragma once

#include "common/pod.h"

/* Keeps what the pod has without the sidecar: its quota's approval, and its QoS class. */
void rk_resources_set(cJSON *sidecar, const cJSON *pod, const rk_settings *settings);

/* Adds the sidecar's share to the pod-level resources, if there are any. Call it once. */
void rk_resources_add_to_pod(cJSON *spec, const cJSON *sidecar);
