/* The workloads and bare pods that own Rings. A reference is an element of ownerReferences. */
#pragma once

#include "common/api.h"

#define RK_JOB_INDEX "batch.kubernetes.io/job-completion-index"                /* an annotation */
#define RK_STATEFUL_SET_INDEX "apps.kubernetes.io/pod-index"                   /* a label */
#define RK_STATEFUL_SET_REVISION "controller-revision-hash"                    /* a label */
#define RK_GROUP_REVISION "leaderworkerset.sigs.k8s.io/template-revision-hash" /* a label */

/* The reference to the object's controller, or NULL. */
const cJSON *rk_controller_of(const cJSON *object);

bool rk_owners_include(const cJSON *references, const char *uid);

/* Appends a reference that claims no control, and does not hold up the owner's deletion. */
void rk_owners_add(cJSON *references, const cJSON *reference);
void rk_owners_add_object(cJSON *references, const rk_kind *kind, const cJSON *object);

/* Whether the operator can read owners of this kind. */
bool rk_owner_is_known(const cJSON *reference);

/* Gives NULL if the owner is gone, even if another has its name, or if its kind is not known. */
REKNIT_MUST_USE reknit_status rk_owner_get(const rk_api *api, const cJSON *reference, cJSON **owner,
                                           rk_error *error);

/* The same, but INVALID if the owner is gone. */
REKNIT_MUST_USE reknit_status rk_owner_require(const rk_api *api, const cJSON *reference,
                                               cJSON **owner, rk_error *error);

/* The element of status.conditions that has this type and status, or NULL. */
const cJSON *rk_condition(const cJSON *object, const char *type, const char *status);

bool rk_is_being_deleted(const cJSON *object);

/* Whether a pod or a workload has completed, has failed or is being deleted. */
bool rk_has_ended(const cJSON *object);

/* How many pods a Job, StatefulSet, ReplicaSet or Deployment runs at once. */
int64_t rk_workload_pod_count(const cJSON *workload);

/* Of a Deployment or one of its ReplicaSets; "" for other objects. */
const char *rk_workload_revision(const cJSON *workload);
