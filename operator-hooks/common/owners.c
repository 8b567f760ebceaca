#include "common/owners.h"

static const rk_kind *const KNOWN[] = {&RK_POD,         &RK_JOB,        &RK_STATEFUL_SET,
                                       &RK_REPLICA_SET, &RK_DEPLOYMENT, &RK_JOB_SET,
                                       &RK_PYTORCH_JOB};

const cJSON *rk_controller_of(const cJSON *object) {
    const cJSON *references = rk_json_get(object, "metadata.ownerReferences");
    const cJSON *reference = NULL;
    cJSON_ArrayForEach(reference, references) {
        if (rk_json_true(reference, "controller")) {
            return reference;
        }
    }
    return NULL;
}

bool rk_owners_include(const cJSON *references, const char *uid) {
    const cJSON *reference = NULL;
    cJSON_ArrayForEach(reference, references) {
        if (rk_json_is(reference, "uid", uid)) {
            return true;
        }
    }
    return false;
}

static void add(cJSON *references, const char *version, const char *kind, const cJSON *identity) {
    if (rk_owners_include(references, rk_json_text(identity, "uid"))) {
        return;
    }
    cJSON *reference = rk_json_put_object(references, NULL);
    rk_json_put_text(reference, "apiVersion", version);
    rk_json_put_text(reference, "kind", kind);
    rk_json_put_text(reference, "name", rk_json_text(identity, "name"));
    rk_json_put_text(reference, "uid", rk_json_text(identity, "uid"));
}

void rk_owners_add(cJSON *references, const cJSON *reference) {
    add(references, rk_json_text(reference, "apiVersion"), rk_json_text(reference, "kind"),
        reference);
}

void rk_owners_add_object(cJSON *references, const rk_kind *kind, const cJSON *object) {
    add(references, kind->version, kind->kind, rk_json_member(object, "metadata"));
}

static const rk_kind *kind_of(const cJSON *reference) {
    for (size_t i = 0; i < RK_COUNT(KNOWN); i++) {
        if (rk_is_kind(reference, KNOWN[i])) {
            return KNOWN[i];
        }
    }
    return NULL;
}

bool rk_owner_is_known(const cJSON *reference) {
    return kind_of(reference) != NULL;
}

reknit_status rk_owner_get(const rk_api *api, const cJSON *reference, cJSON **owner,
                           rk_error *error) {
    *owner = NULL;
    const rk_kind *kind = kind_of(reference);
    if (kind) {
        RK_TRY(rk_api_get(api, kind, rk_json_text(reference, "name"), owner, error));
    }
    if (!rk_json_is(*owner, "metadata.uid", rk_json_text(reference, "uid"))) {
        cJSON_Delete(*owner);
        *owner = NULL;
    }
    return REKNIT_OK;
}

reknit_status rk_owner_require(const rk_api *api, const cJSON *reference, cJSON **owner,
                               rk_error *error) {
    RK_TRY(rk_owner_get(api, reference, owner, error));
    if (!*owner && rk_owner_is_known(reference)) {
        return RK_FAIL(error, REKNIT_INVALID, "the pod's owner, %s %s, no longer exists",
                       rk_json_text(reference, "kind"), rk_json_text(reference, "name"));
    }
    return REKNIT_OK;
}

bool rk_is_being_deleted(const cJSON *object) {
    return rk_json_get(object, "metadata.deletionTimestamp") != NULL;
}

const cJSON *rk_condition(const cJSON *object, const char *type, const char *status) {
    const cJSON *conditions = rk_json_get(object, "status.conditions");
    const cJSON *condition = NULL;
    cJSON_ArrayForEach(condition, conditions) {
        if (rk_json_is(condition, "type", type) && rk_json_is(condition, "status", status)) {
            return condition;
        }
    }
    return NULL;
}

bool rk_has_ended(const cJSON *object) {
    return rk_condition(object, "Complete", "True") || rk_condition(object, "Succeeded", "True") ||
           rk_condition(object, "Failed", "True") || rk_is_being_deleted(object) ||
           rk_json_is(object, "status.phase", "Succeeded") ||
           rk_json_is(object, "status.phase", "Failed");
}

int64_t rk_workload_pod_count(const cJSON *workload) {
    int64_t replicas = rk_json_integer(workload, "spec.replicas", 1);
    int64_t pod_count = rk_json_integer(workload, "spec.parallelism", replicas);
    int64_t completions = rk_json_integer(workload, "spec.completions", pod_count);
    return RK_MIN(pod_count, completions);
}

const char *rk_workload_revision(const cJSON *workload) {
    const char *revision = cJSON_GetStringValue(rk_json_member(
        rk_json_get(workload, "metadata.annotations"), "deployment.kubernetes.io/revision"));
    return revision ? revision : "";
}
