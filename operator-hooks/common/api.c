#include "common/api.h"

#include <stdio.h>
#include <string.h>

#include "common/edit.h"
#include "kube/watch.h"

const rk_kind RK_RING = {"reknit.dev/v1alpha1", "Ring", "rings"};
const rk_kind RK_POD = {"v1", "Pod", "pods"};
const rk_kind RK_NODE = {"v1", "Node", "nodes"};
const rk_kind RK_SECRET = {"v1", "Secret", "secrets"};
const rk_kind RK_SERVICE_ACCOUNT = {"v1", "ServiceAccount", "serviceaccounts"};
const rk_kind RK_EVENT = {"v1", "Event", "events"};
const rk_kind RK_DISRUPTION_BUDGET = {"policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"};
const rk_kind RK_ROLE = {"rbac.authorization.k8s.io/v1", "Role", "roles"};
const rk_kind RK_ROLE_BINDING = {"rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings"};
const rk_kind RK_JOB = {"batch/v1", "Job", "jobs"};
const rk_kind RK_STATEFUL_SET = {"apps/v1", "StatefulSet", "statefulsets"};
const rk_kind RK_REPLICA_SET = {"apps/v1", "ReplicaSet", "replicasets"};
const rk_kind RK_DEPLOYMENT = {"apps/v1", "Deployment", "deployments"};
const rk_kind RK_JOB_SET = {"jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets"};
const rk_kind RK_PYTORCH_JOB = {"kubeflow.org/v1", "PyTorchJob", "pytorchjobs"};
const rk_kind RK_LEADER_WORKER_SET = {"leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet",
                                      "leaderworkersets"};

bool rk_is_kind(const cJSON *object, const rk_kind *kind) {
    size_t group = strcspn(kind->version, "/") + 1;
    return strncmp(rk_json_text(object, "apiVersion"), kind->version, group) == 0 &&
           rk_json_is(object, "kind", kind->kind);
}

cJSON *rk_new_object(const rk_kind *kind, const char *name) {
    cJSON *object = rk_json_new_object();
    rk_json_put_text(object, "apiVersion", kind->version);
    rk_json_put_text(object, "kind", kind->kind);
    rk_json_put_text(rk_json_put_object(object, "metadata"), "name", name);
    return object;
}

rk_buffer rk_api_path(const rk_api *api, const rk_kind *kind, const char *name) {
    char root[64];
    snprintf(root, sizeof root, "/%s/%s", strchr(kind->version, '/') ? "apis" : "api",
             kind->version);
    rk_buffer path = {0};
    rk_kube_put_path(&path, root, api->namespace_name, kind->resource, name);
    return path;
}

/* A named object that does not exist is no failure, and gives NULL. `result` may be NULL. */
static reknit_status send_request(const rk_api *api, const rk_kind *kind, const char *name,
                                  rk_kube_request request, cJSON **result, rk_error *error) {
    rk_buffer path = rk_api_path(api, kind, name);
    request.path = rk_buffer_text(&path);
    rk_kube_reply reply = {0};
    reknit_status status = rk_kube_send(api->kube, &request, &reply, error);
    rk_buffer_free(&path);
    if (result) {
        *result = reply.body;
    } else {
        cJSON_Delete(reply.body);
    }
    return name && reply.code == RK_HTTP_NOT_FOUND ? REKNIT_OK : status;
}

reknit_status rk_api_get(const rk_api *api, const rk_kind *kind, const char *name, cJSON **object,
                         rk_error *error) {
    return send_request(api, kind, name, (rk_kube_request){0}, object, error);
}

reknit_status rk_api_list(const rk_api *api, const rk_kind *kind, const char *label,
                          const char *value, cJSON **objects, rk_error *error) {
    rk_buffer path = rk_api_path(api, kind, NULL);
    rk_buffer selector = {0};
    rk_kube_query query = {.path = rk_buffer_text(&path)};
    if (label) {
        rk_put_format(&selector, "%s=%s", label, value);
        query.labels = rk_buffer_text(&selector);
    }
    reknit_status status = rk_kube_list(api->kube, &query, objects, error);
    rk_buffer_free(&selector);
    rk_buffer_free(&path);
    return status;
}

reknit_status rk_api_create(const rk_api *api, const rk_kind *kind, const cJSON *object,
                            rk_error *error) {
    rk_kube_request request = {.method = "POST", .body = object};
    return send_request(api, kind, NULL, request, NULL, error);
}

/* Takes `body` over. The object's metadata.`field` goes under `conditions`, as a precondition. */
static reknit_status send_if_same(const rk_api *api, const rk_kind *kind, const cJSON *object,
                                  const char *field, rk_kube_request request, cJSON *body,
                                  const char *conditions, rk_error *error) {
    const cJSON *metadata = rk_json_member(object, "metadata");
    rk_json_put_text(rk_edit_object(body, conditions), field, rk_json_text(metadata, field));
    request.body = body;
    reknit_status status =
        send_request(api, kind, rk_json_text(metadata, "name"), request, NULL, error);
    cJSON_Delete(body);
    return status;
}

reknit_status rk_api_patch(const rk_api *api, const rk_kind *kind, const cJSON *object,
                           cJSON *changes, rk_error *error) {
    rk_kube_request request = {.method = "PATCH", .content_type = RK_KUBE_MERGE_PATCH};
    return send_if_same(api, kind, object, "resourceVersion", request, changes, "metadata", error);
}

reknit_status rk_api_delete(const rk_api *api, const rk_kind *kind, const cJSON *object,
                            rk_error *error) {
    rk_kube_request request = {.method = "DELETE"};
    return send_if_same(api, kind, object, "resourceVersion", request, rk_json_new_object(),
                        "preconditions", error);
}

reknit_status rk_api_remove_finalizer(const rk_api *api, const cJSON *pod, const char *finalizer,
                                      rk_error *error) {
    rk_kube_request request = {.method = "PATCH",
                               .content_type = "application/strategic-merge-patch+json"};
    cJSON *changes = rk_json_new_object();
    rk_put_texts(rk_json_put_object(changes, "metadata"), "$deleteFromPrimitiveList/finalizers",
                 RK_TEXTS(finalizer));
    return send_if_same(api, &RK_POD, pod, "uid", request, changes, "metadata", error);
}

reknit_status rk_api_force_delete(const rk_api *api, const cJSON *pod, rk_error *error) {
    cJSON *options = rk_json_new_object();
    rk_json_put_integer(options, "gracePeriodSeconds", 0);
    return send_if_same(api, &RK_POD, pod, "uid", (rk_kube_request){.method = "DELETE"}, options,
                        "preconditions", error);
}
