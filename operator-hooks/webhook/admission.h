/* Answers AdmissionReviews: injects pods, lifts the limits of Jobs, and checks the pod templates of
 * workloads. */
#pragma once

#include "webhook/ring_assignment.h"

typedef struct {
    const char *image;
    const char *image_pull_policy;
    rk_log_format log_format;

    /* rk_assign_ring, which is all the I/O that admission does. */
    reknit_status (*assign_ring)(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring,
                                 int64_t *index, rk_error *error);
    rk_kube *kube;
} rk_admission;

/* Gives the reply, for the caller to delete, or NULL if `review` is no AdmissionReview. */
cJSON *rk_admit(const rk_admission *admission, const cJSON *review);
