/* Decides which Ring a new pod belongs to, and changes nothing in the cluster. */
#pragma once

#include "config/settings.h"
#include "kube/client.h"

typedef struct {
    const char *namespace_name;
    const cJSON *pod;
    const rk_settings *settings;
    const char *image; /* for a new Ring */
} rk_new_pod;

/* In place of the slot that a pod prefers. */
enum {
    RK_NO_INDEX = -1,
    RK_OWN_INDEX = -2 /* the one that its Job or StatefulSet gives it, if any */
};

/* The workers among the `pod_count` pods of a `kind`. INVALID if the settings do not suit them. */
REKNIT_MUST_USE reknit_status rk_workers_among(const rk_settings *settings, const char *kind,
                                               int64_t pod_count, int64_t *workers,
                                               rk_error *error);

/* Gives the Ring, stored or proposed, for the caller to delete, and the pod's index. INVALID if the
 * pod's author has to act. */
REKNIT_MUST_USE reknit_status rk_assign_ring(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring,
                                             int64_t *index, rk_error *error);
