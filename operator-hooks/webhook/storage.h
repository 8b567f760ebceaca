/* The trainer's volume that holds checkpoint-dir, which the sidecar writes. No I/O. */
#pragma once

#include "common/pod.h"

/* INVALID unless the sidecars of all pods could write there, and what they write outlives them. */
REKNIT_MUST_USE reknit_status rk_storage_check(const cJSON *pod, const rk_settings *settings,
                                               rk_error *error);

/* The same for what only a StatefulSet tells: that each pod gets a volume of its own. */
REKNIT_MUST_USE reknit_status rk_storage_check_claims(const cJSON *workload,
                                                      const rk_settings *settings, rk_error *error);

/* Gives the sidecar the trainer's mount, and its user and group. */
void rk_storage_share(cJSON *sidecar, const cJSON *pod, const rk_settings *settings);
