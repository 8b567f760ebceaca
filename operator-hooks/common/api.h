/* The operator's requests to the Kubernetes API, within one namespace. MISMATCH means that another
 * writer came first. Every object that comes back is the caller's to delete. */
#pragma once

#include "kube/client.h"

typedef struct {
    const char *version; /* as in apiVersion */
    const char *kind;
    const char *resource;
} rk_kind;

extern const rk_kind RK_RING, RK_POD, RK_NODE, RK_SECRET, RK_SERVICE_ACCOUNT, RK_EVENT,
    RK_DISRUPTION_BUDGET, RK_ROLE, RK_ROLE_BINDING, RK_JOB, RK_STATEFUL_SET, RK_REPLICA_SET,
    RK_DEPLOYMENT, RK_JOB_SET, RK_PYTORCH_JOB, RK_LEADER_WORKER_SET;

typedef struct {
    rk_kube *kube;
    const char *namespace_name; /* NULL: all, for rk_api_path */
} rk_api;

/* Whether an object, or a reference to one, is of this kind, in any version of its group. */
bool rk_is_kind(const cJSON *object, const rk_kind *kind);

cJSON *rk_new_object(const rk_kind *kind, const char *name);

/* Of the collection, if `name` is NULL. */
rk_buffer rk_api_path(const rk_api *api, const rk_kind *kind, const char *name);

/* Gives NULL if there is no such object. */
REKNIT_MUST_USE reknit_status rk_api_get(const rk_api *api, const rk_kind *kind, const char *name,
                                         cJSON **object, rk_error *error);

/* Gives an array of the objects that have `label`=`value`, or of all if `label` is NULL. */
REKNIT_MUST_USE reknit_status rk_api_list(const rk_api *api, const rk_kind *kind, const char *label,
                                          const char *value, cJSON **objects, rk_error *error);

REKNIT_MUST_USE reknit_status rk_api_create(const rk_api *api, const rk_kind *kind,
                                            const cJSON *object, rk_error *error);

/* Both act only if `object` has not changed since it was read, and succeed if it is gone. The merge
 * patch `changes` is taken over. */
REKNIT_MUST_USE reknit_status rk_api_patch(const rk_api *api, const rk_kind *kind,
                                           const cJSON *object, cJSON *changes, rk_error *error);
REKNIT_MUST_USE reknit_status rk_api_delete(const rk_api *api, const rk_kind *kind,
                                            const cJSON *object, rk_error *error);

/* These two act on the pod whatever has changed in it, but never on another of the same name. */
REKNIT_MUST_USE reknit_status rk_api_remove_finalizer(const rk_api *api, const cJSON *pod,
                                                      const char *finalizer, rk_error *error);
REKNIT_MUST_USE reknit_status rk_api_force_delete(const rk_api *api, const cJSON *pod,
                                                  rk_error *error);
