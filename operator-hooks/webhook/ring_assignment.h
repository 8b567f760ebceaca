/* Decides which Ring a new pod belongs to. The first pod of a job creates the Ring before it is
 * admitted, and creation is atomic, so all operators agree on a job's Ring, workers and image. */
#pragma once

#include "config/settings.h"
#include "kube/client.h"

typedef struct {
    const char *namespace_name;
    const cJSON *pod;
    const rk_settings *settings;
    const char *image; /* for a new Ring */
    const char *nonce; /* differs from that of every other request */
    bool dry_run;      /* change nothing in the cluster */
} rk_new_pod;

/* In place of the slot that a pod prefers. */
enum {
    RK_NO_INDEX = -1,
    RK_OWN_INDEX = -2 /* the one that its Job or StatefulSet gives it, if any */
};

/* INVALID if the settings do not suit the `pod_count` pods of a `kind` that stand in for `workers`.
 */
REKNIT_MUST_USE reknit_status rk_check_pod_count(const rk_settings *settings, const char *kind,
                                                 int64_t pod_count, rk_error *error);

/* Gives the Ring, for the caller to delete, and the pod's index. INVALID if the pod's author has to
 * act. */
REKNIT_MUST_USE reknit_status rk_assign_ring(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring,
                                             int64_t *index, rk_error *error);
