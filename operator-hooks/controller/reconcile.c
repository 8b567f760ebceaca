#include "controller/reconcile.h"

#include <stdlib.h>

#include "common/edit.h"
#include "common/owners.h"
#include "common/pod.h"
#include "controller/dependents.h"
#include "controller/terminating_nodes.h"

enum {
    /* Longer than the API server takes to store a pod that the webhook has admitted. */
    UNCLAIMED_GRACE_MS = 30000,
    /* Ending a Job deletes its running pods, logs and all, so they first get time to exit. */
    EXIT_GRACE_MS = 15000,
};

typedef struct {
    const rk_api *api;
    rk_taints *taints;
    cJSON *ring;
    cJSON *pods;
    int64_t quiet_ms;
    bool again;
} job;

static void report(const job *self, const char *event, const char *verb, const cJSON *object) {
    rk_log(RK_INFO, event,
           RK_FIELDS(RK_TEXT("namespace", self->api->namespace_name),
                     RK_TEXT("ring", rk_json_text(self->ring, "metadata.name"))),
           "%s the %s %s", verb, rk_json_text(object, "kind"),
           rk_json_text(object, "metadata.name"));
}

/* Pods of an earlier Ring of the same name have the same label, but another Secret. */
static void drop_foreign_pods(job *self) {
    for (cJSON *pod = self->pods->child, *next = NULL; pod; pod = next) {
        next = pod->next;
        const cJSON *volume =
            rk_find_named(rk_json_get(pod, "spec.volumes"), RK_CREDENTIALS_VOLUME);
        if (!rk_json_is(volume, "secret.secretName", rk_json_text(self->ring, "spec.secretName"))) {
            cJSON_Delete(cJSON_DetachItemViaPointer(self->pods, pod));
        }
    }
}

static bool has_live_pods(const job *self) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, self->pods) {
        if (!rk_has_ended(pod)) {
            return true;
        }
    }
    return false;
}

/* Takes `object` over. One that exists is left as it is. */
static reknit_status ensure(const job *self, const rk_kind *kind, cJSON *object, rk_error *error) {
    reknit_status status = rk_api_create(self->api, kind, object, error);
    if (status == REKNIT_OK) {
        report(self, "object_created", "created", object);
    }
    cJSON_Delete(object);
    return status == REKNIT_MISMATCH ? REKNIT_OK : status;
}

static reknit_status bind_accounts(const job *self, rk_error *error) {
    cJSON *bound = rk_json_new_object();
    reknit_status status = REKNIT_OK;
    for (const cJSON *pod = self->pods->child; pod && status == REKNIT_OK; pod = pod->next) {
        const char *account = rk_json_text(pod, "spec.serviceAccountName");
        if (account[0] && !rk_json_member(bound, account)) {
            rk_json_put_bool(bound, account, true);
            status =
                ensure(self, &RK_ROLE_BINDING, rk_ring_role_binding(self->ring, account), error);
        }
    }
    cJSON_Delete(bound);
    return status;
}

static reknit_status provide(const job *self, rk_error *error) {
    cJSON *secret = NULL;
    RK_TRY(rk_ring_secret(self->ring, &secret, error));
    RK_TRY(ensure(self, &RK_SECRET, secret, error));
    RK_TRY(ensure(self, &RK_ROLE, rk_ring_role(self->ring), error));
    return bind_accounts(self, error);
}

/* A joined job's Ring belongs to all its owners, so it is collected only after the last one. */
static reknit_status adopt(const job *self, rk_error *error) {
    cJSON *changes = rk_json_new_object();
    cJSON *metadata = rk_json_put_object(changes, "metadata");
    const cJSON *known = rk_json_get(self->ring, "metadata.ownerReferences");
    cJSON *owners =
        rk_json_put(metadata, "ownerReferences", known ? rk_json_copy(known) : rk_json_new_array());
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, self->pods) {
        if (rk_is_being_deleted(pod)) {
            continue;
        }
        if (rk_controller_of(pod)) {
            rk_owners_add(owners, rk_controller_of(pod));
        } else {
            rk_owners_add_object(owners, &RK_POD, pod);
        }
    }
    if (cJSON_GetArraySize(owners) == cJSON_GetArraySize(known)) {
        cJSON_Delete(changes);
        return REKNIT_OK;
    }
    return rk_api_patch(self->api, &RK_RING, self->ring, changes, error);
}

/* Not a count, since each write to a Ring makes its leader's next one conflict. */
static reknit_status mark_live(const job *self, rk_error *error) {
    bool live = false;
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, self->pods) {
        live = live || rk_json_is(pod, "status.phase", "Running");
    }
    if (rk_ring_marked(self->ring, live)) {
        return REKNIT_OK;
    }
    cJSON *changes = rk_json_new_object();
    rk_ring_mark(changes, live);
    return rk_api_patch(self->api, &RK_RING, self->ring, changes, error);
}

/* A deadline ends a Job whatever its backoffLimit and podFailurePolicy say. */
static reknit_status end_job(job *self, const cJSON *workload, rk_error *error) {
    if (!workload || rk_has_ended(workload) ||
        rk_json_integer(workload, "spec.activeDeadlineSeconds", -1) == 1) {
        return REKNIT_OK;
    }
    if (has_live_pods(self) && self->quiet_ms < EXIT_GRACE_MS) {
        self->again = true;
        return REKNIT_OK;
    }
    cJSON *changes = rk_json_new_object();
    rk_json_put_integer(rk_json_put_object(changes, "spec"), "activeDeadlineSeconds", 1);
    RK_TRY(rk_api_patch(self->api, &RK_JOB, workload, changes, error));
    report(self, "job_ended", "the Ring has failed, so ended", workload);
    return REKNIT_OK;
}

static reknit_status end_listed_jobs(job *self, const cJSON *references, rk_error *error) {
    const cJSON *reference = NULL;
    cJSON_ArrayForEach(reference, references) {
        if (rk_is_kind(reference, &RK_JOB)) {
            cJSON *workload = NULL;
            RK_TRY(rk_owner_get(self->api, reference, &workload, error));
            reknit_status status = end_job(self, workload, error);
            cJSON_Delete(workload);
            RK_TRY(status);
        }
    }
    return REKNIT_OK;
}

/* The Jobs of a JobSet do not own its Ring, and are known by their pods. */
static reknit_status end_jobs(job *self, rk_error *error) {
    const cJSON *owners = rk_json_get(self->ring, "metadata.ownerReferences");
    cJSON *references = owners ? rk_json_copy(owners) : rk_json_new_array();
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, self->pods) {
        if (rk_is_kind(references->child, &RK_JOB_SET) && rk_controller_of(pod)) {
            rk_owners_add(references, rk_controller_of(pod));
        }
    }
    reknit_status status = end_listed_jobs(self, references, error);
    cJSON_Delete(references);
    return status;
}

/* Of a Ring with no pods: whether none will come, though the garbage collector would leave it. */
static reknit_status is_obsolete(job *self, bool *obsolete, rk_error *error) {
    const cJSON *owner = cJSON_GetArrayItem(rk_json_get(self->ring, "metadata.ownerReferences"), 0);
    if (!owner) {
        *obsolete = self->quiet_ms >= UNCLAIMED_GRACE_MS;
        self->again = !*obsolete;
    } else if (rk_is_kind(owner, &RK_DEPLOYMENT)) {
        cJSON *deployment = NULL;
        RK_TRY(rk_owner_get(self->api, owner, &deployment, error));
        /* Not just different: a Deployment records its revision after its ReplicaSet does. */
        *obsolete = strtoll(rk_workload_revision(deployment), NULL, 10) >
                    strtoll(rk_json_text(self->ring, "spec.revision"), NULL, 10);
        cJSON_Delete(deployment);
    } else if (rk_is_kind(owner, &RK_LEADER_WORKER_SET)) {
        cJSON *leaders = NULL;
        RK_TRY(
            rk_api_get(self->api, &RK_STATEFUL_SET, rk_json_text(owner, "name"), &leaders, error));
        const cJSON *template = rk_json_get(leaders, "spec.template");
        *obsolete = template && !rk_json_is(self->ring, "spec.revision",
                                            rk_label_of(template, RK_GROUP_REVISION));
        cJSON_Delete(leaders);
    }
    return REKNIT_OK;
}

static reknit_status reconcile(job *self, rk_error *error) {
    drop_foreign_pods(self);
    bool obsolete = false;
    if (!self->pods->child) {
        RK_TRY(is_obsolete(self, &obsolete, error));
    }
    if (obsolete) {
        RK_TRY(rk_api_delete(self->api, &RK_RING, self->ring, error));
        report(self, "ring_deleted", "no pod uses it, so deleted", self->ring);
        return REKNIT_OK;
    }
    if (rk_ring_failed(self->ring)) {
        RK_TRY(end_jobs(self, error));
    }
    if (has_live_pods(self)) {
        RK_TRY(provide(self, error));
    }
    if (rk_json_get(self->ring, "spec.job")) {
        RK_TRY(adopt(self, error));
    }
    RK_TRY(rk_publish_terminating_nodes(self->api, self->taints, self->ring, self->pods,
                                        &self->again, error));
    return mark_live(self, error);
}

reknit_status rk_reconcile(const rk_api *api, rk_taints *taints, const char *ring_name,
                           int64_t quiet_ms, bool *again, rk_error *error) {
    job self = {.api = api, .taints = taints, .quiet_ms = quiet_ms};
    reknit_status status = rk_api_get(api, &RK_RING, ring_name, &self.ring, error);
    if (self.ring && !rk_is_being_deleted(self.ring)) {
        status = rk_api_list(api, &RK_POD, RK_RING_LABEL, ring_name, &self.pods, error);
        status = status == REKNIT_OK ? reconcile(&self, error) : status;
    }
    *again = self.again;
    cJSON_Delete(self.pods);
    cJSON_Delete(self.ring);
    return status;
}
