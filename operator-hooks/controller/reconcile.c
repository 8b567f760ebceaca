#include "controller/reconcile.h"

#include <stdlib.h>

#include "common/edit.h"
#include "common/owners.h"
#include "common/pod.h"
#include "common/proposal.h"
#include "controller/dependents.h"
#include "controller/disruption_budget.h"
#include "controller/jobs.h"
#include "controller/lost_pods.h"
#include "controller/pod_problems.h"
#include "controller/terminating_nodes.h"

/* Another operator may come first, so the Ring is read in the pass that its creation sets off. */
static reknit_status create_ring(rk_pass *pass, rk_error *error) {
    for (const cJSON *pod = pass->pods->child; pod && !pass->ring; pod = pod->next) {
        pass->ring = rk_proposal_read(pod);
    }
    return pass->ring ? rk_pass_create(pass, &RK_RING, rk_json_copy(pass->ring), error) : REKNIT_OK;
}

/* It was admitted with another size or image before the Ring was made, and its Secret never comes.
 */
static reknit_status replace_if_waiting(const rk_pass *pass, const cJSON *pod, rk_error *error) {
    cJSON *proposal = rk_proposal_read(pod);
    bool waiting = proposal != NULL;
    cJSON_Delete(proposal);
    if (waiting && rk_controller_of(pod)) {
        return rk_replace_pod(pass, pod,
                              "it was admitted with another size or sidecar image than the job has",
                              error);
    }
    if (waiting) {
        rk_pass_warn(pass, "PodMismatch", rk_json_text(pod, "metadata.uid"),
                     "The pod %s was admitted with another size or sidecar image than the job has, "
                     "so it cannot start; make it again.",
                     rk_json_text(pod, "metadata.name"));
    }
    return REKNIT_OK;
}

/* A pod with the Ring's label is not the job's unless it has the Ring's Secret too. */
static reknit_status drop_foreign_pods(rk_pass *pass, rk_error *error) {
    for (cJSON *pod = pass->pods->child, *next = NULL; pod; pod = next) {
        next = pod->next;
        const cJSON *volume =
            rk_find_named(rk_json_get(pod, "spec.volumes"), RK_CREDENTIALS_VOLUME);
        if (!rk_json_is(volume, "secret.secretName", rk_json_text(pass->ring, "spec.secretName"))) {
            RK_TRY(replace_if_waiting(pass, pod, error));
            cJSON_Delete(cJSON_DetachItemViaPointer(pass->pods, pod));
        }
    }
    return REKNIT_OK;
}

/* One step's failure must not hold up the others. The first one is kept, and causes another pass.
 */
typedef struct {
    reknit_status status;
    rk_error error;
} first_failure;

static void keep_first(first_failure *first, reknit_status status, const rk_error *error) {
    if (first->status == REKNIT_OK && status != REKNIT_OK) {
        *first = (first_failure){status, *error};
    }
}

/* Takes `object` over, and returns whether it was missing. A full quota also refuses an object that
 * exists, so a refusal is shown only until the sidecars have proved that they have all they need.
 */
static bool ensure(const rk_pass *pass, const rk_kind *kind, cJSON *object, first_failure *first) {
    rk_error error;
    reknit_status status = rk_pass_create(pass, kind, object, &error);
    if (status != REKNIT_OK && status != REKNIT_MISMATCH) {
        keep_first(first, status, &error);
        if (!rk_json_get(pass->ring, "status.phase")) {
            rk_pass_warn(pass, "FailedCreate", kind->kind, "Cannot make the job's %s: %s",
                         kind->kind, error.text);
        }
    }
    return status == REKNIT_OK;
}

static void create_dependents(const rk_pass *pass, first_failure *first) {
    bool begun = rk_json_get(pass->ring, "status.phase") != NULL;
    if (!rk_pass_has_live_pods(pass) || (begun && !rk_pass_has_pods_in(pass, "Pending"))) {
        return;
    }
    ensure(pass, &RK_SERVICE_ACCOUNT, rk_ring_account(pass->ring), first);
    ensure(pass, &RK_ROLE, rk_ring_role(pass->ring), first);
    ensure(pass, &RK_ROLE_BINDING, rk_ring_role_binding(pass->ring), first);
    ensure(pass, &RK_SECRET, rk_ring_token(pass->ring), first);
    cJSON *secret = NULL;
    rk_error error;
    keep_first(first, rk_ring_secret(pass->ring, &secret, &error), &error);
    if (secret && ensure(pass, &RK_SECRET, secret, first) && rk_pass_has_pods_in(pass, "Running")) {
        rk_pass_warn(pass, "SecretLost", "",
                     "The Secret %s was deleted, and its keys with it, so new pods cannot join "
                     "those that run.",
                     rk_json_text(pass->ring, "spec.secretName"));
    }
}

/* A joined job's Ring belongs to all its owners, so it is collected only after the last one. */
static reknit_status adopt(const rk_pass *pass, rk_error *error) {
    cJSON *changes = rk_json_new_object();
    cJSON *metadata = rk_json_put_object(changes, "metadata");
    const cJSON *known = rk_json_get(pass->ring, "metadata.ownerReferences");
    cJSON *owners =
        rk_json_put(metadata, "ownerReferences", known ? rk_json_copy(known) : rk_json_new_array());
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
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
    return rk_api_patch(pass->api, &RK_RING, pass->ring, changes, error);
}

/* Not a count, since each write to a Ring makes its leader's next one conflict. */
static reknit_status mark_live(const rk_pass *pass, rk_error *error) {
    bool live = rk_pass_has_pods_in(pass, "Running");
    if (rk_ring_marked(pass->ring, live)) {
        return REKNIT_OK;
    }
    cJSON *changes = rk_json_new_object();
    rk_ring_mark(changes, live);
    return rk_api_patch(pass->api, &RK_RING, pass->ring, changes, error);
}

/* Of a Ring with no pods: whether none will come, though the garbage collector would leave it. */
static reknit_status is_obsolete(const rk_pass *pass, bool *obsolete, rk_error *error) {
    const cJSON *owner = cJSON_GetArrayItem(rk_json_get(pass->ring, "metadata.ownerReferences"), 0);
    const char *revision = rk_json_text(pass->ring, "spec.revision");
    cJSON *workload = NULL;
    if (!owner) {
        *obsolete = true;
    } else if (rk_is_kind(owner, &RK_DEPLOYMENT)) {
        RK_TRY(rk_owner_get(pass->api, owner, &workload, error));
        /* Not just different: a Deployment records its revision after its ReplicaSet does. */
        *obsolete = strtoll(rk_workload_revision(workload), NULL, 10) > strtoll(revision, NULL, 10);
    } else if (rk_is_kind(owner, &RK_STATEFUL_SET) && revision[0]) {
        RK_TRY(rk_owner_get(pass->api, owner, &workload, error));
        *obsolete = workload && !rk_json_is(workload, "status.updateRevision", revision);
    } else if (rk_is_kind(owner, &RK_LEADER_WORKER_SET)) {
        RK_TRY(
            rk_api_get(pass->api, &RK_STATEFUL_SET, rk_json_text(owner, "name"), &workload, error));
        const char *newest = rk_label_of(rk_json_get(workload, "spec.template"), RK_GROUP_REVISION);
        *obsolete = workload && !rk_json_is(pass->ring, "spec.revision", newest);
    }
    cJSON_Delete(workload);
    return REKNIT_OK;
}

static reknit_status reconcile(rk_pass *pass, const rk_node_taints *taints, rk_error *error) {
    RK_TRY(drop_foreign_pods(pass, error));
    bool obsolete = false;
    if (!pass->pods->child) {
        RK_TRY(is_obsolete(pass, &obsolete, error));
    }
    if (obsolete) {
        RK_TRY(rk_api_delete(pass->api, &RK_RING, pass->ring, error));
        rk_pass_log(pass, RK_INFO, "ring_deleted", "no pod uses it, so deleted", &RK_RING,
                    pass->ring);
        return REKNIT_OK;
    }
    first_failure first = {0};
    keep_first(&first,
               rk_publish_terminating_nodes(pass->api, taints->terminating, pass->ring, pass->pods,
                                            &pass->again, error),
               error);
    keep_first(&first, rk_replace_unreachable_pods(pass, taints->unreachable, error), error);
    create_dependents(pass, &first);
    if (rk_json_get(pass->ring, "spec.job")) {
        keep_first(&first, adopt(pass, error), error);
    }
    keep_first(&first, rk_report_pod_problems(pass, error), error);
    keep_first(&first, rk_reconcile_jobs(pass, error), error);
    keep_first(&first, rk_reconcile_disruption_budget(pass, error), error);
    keep_first(&first, mark_live(pass, error), error);
    *error = first.error;
    return first.status;
}

reknit_status rk_reconcile(const rk_api *api, const rk_node_taints *taints, const char *ring_name,
                           int64_t quiet_ms, bool *again, rk_error *error) {
    rk_pass pass = {.api = api, .quiet_ms = quiet_ms};
    reknit_status status = rk_api_get(api, &RK_RING, ring_name, &pass.ring, error);
    if (status == REKNIT_OK && !rk_is_being_deleted(pass.ring)) {
        status = rk_api_list(api, &RK_POD, RK_RING_LABEL, ring_name, &pass.pods, error);
    }
    if (status == REKNIT_OK && pass.pods) {
        status = pass.ring ? reconcile(&pass, taints, error) : create_ring(&pass, error);
    }
    *again = pass.again;
    cJSON_Delete(pass.pods);
    cJSON_Delete(pass.ring);
    return status;
}
