#include "controller/lost_pods.h"

#include <time.h>

#include "common/edit.h"
#include "common/owners.h"
#include "common/pod.h"

#define TRACKING_FINALIZER "batch.kubernetes.io/job-tracking"

enum {
    /* A trainer that says "preempted" sooner may do so at every start, so the Job's delay stays. */
    SHORTEST_RUN_SECONDS = 10
};

/* The kubelet's words for a container that was gone when its node came back. */
static bool vanished(const cJSON *end) {
    return rk_json_is(end, "reason", "Unknown") ||
           rk_json_is(end, "reason", "ContainerStatusUnknown");
}

static time_t time_of(const cJSON *end, const char *key) {
    struct tm utc = {0};
    return strptime(rk_json_text(end, key), "%Y-%m-%dT%H:%M:%SZ", &utc) ? timegm(&utc) : 0;
}

static bool was_preempted(const cJSON *end) {
    return rk_json_integer(end, "exitCode", 0) == REKNIT_EXIT_RESTART;
}

static bool was_preempted_after_running(const cJSON *end) {
    return was_preempted(end) &&
           time_of(end, "finishedAt") - time_of(end, "startedAt") >= SHORTEST_RUN_SECONDS;
}

static bool is_error(const cJSON *end) {
    return rk_json_integer(end, "exitCode", 0) != 0 && !vanished(end);
}

/* Whether a container other than the sidecar has ended so. */
static bool any_ended(const cJSON *pod, bool (*so)(const cJSON *end)) {
    for (const char *const *list = RK_CONTAINER_STATUSES; *list; list++) {
        const cJSON *statuses = rk_json_get(pod, *list);
        const cJSON *status = NULL;
        cJSON_ArrayForEach(status, statuses) {
            if (!rk_json_is(status, "name", RK_SIDECAR_NAME) &&
                so(rk_json_get(status, "state.terminated"))) {
                return true;
            }
        }
    }
    return false;
}

/* A pod that the kubelet refused to start has a reason, and its replacement may be refused too. */
static bool is_lost(const cJSON *pod) {
    /* Without reknit-exec, a trainer may answer its node's shutdown with 0. If the job has in fact
     * finished, the replacement only exits with 0 too. */
    if (rk_json_is(pod, "status.phase", "Succeeded")) {
        return rk_condition(pod, "DisruptionTarget", "True") != NULL;
    }
    if (rk_is_being_deleted(pod)) {
        return true;
    }
    return rk_json_is(pod, "status.phase", "Failed") &&
           (rk_condition(pod, "DisruptionTarget", "True") ||
            any_ended(pod, was_preempted_after_running) ||
            (rk_json_is(pod, "status.reason", "") && any_ended(pod, vanished)));
}

bool rk_pod_failed_by_itself(const cJSON *pod) {
    return rk_json_is(pod, "status.phase", "Failed") && !is_lost(pod) &&
           !any_ended(pod, was_preempted) && any_ended(pod, is_error);
}

static reknit_status release(const rk_api *api, const cJSON *pod, rk_error *error) {
    bool tracked = rk_has_text(rk_json_get(pod, "metadata.finalizers"), TRACKING_FINALIZER);
    return tracked ? rk_api_remove_finalizer(api, pod, TRACKING_FINALIZER, error) : REKNIT_OK;
}

reknit_status rk_release_if_lost(const rk_api *api, const cJSON *pod, rk_error *error) {
    return is_lost(pod) ? release(api, pod, error) : REKNIT_OK;
}

reknit_status rk_replace_pod(const rk_pass *pass, const cJSON *pod, const char *why,
                             rk_error *error) {
    RK_TRY(release(pass->api, pod, error));
    RK_TRY(rk_api_force_delete(pass->api, pod, error));
    rk_pass_log(pass, RK_INFO, "pod_deleted", "deleted", &RK_POD, pod);
    rk_pass_warn(pass, "PodDeleted", rk_json_text(pod, "metadata.uid"),
                 "Deleted the pod %s so that it is replaced: %s.",
                 rk_json_text(pod, "metadata.name"), why);
    return REKNIT_OK;
}

static bool holds_slot(const cJSON *ring, const cJSON *pod) {
    const cJSON *slots = rk_json_get(ring, "status.slots");
    const cJSON *slot = NULL;
    cJSON_ArrayForEach(slot, slots) {
        if (rk_json_is(slot, "podUID", rk_json_text(pod, "metadata.uid"))) {
            return true;
        }
    }
    return false;
}

static bool is_replaceable(const cJSON *pod) {
    return rk_controller_of(pod) && !rk_json_is(pod, "status.phase", "Succeeded") &&
           !rk_json_is(pod, "status.phase", "Failed") &&
           rk_json_integer(pod, "metadata.deletionGracePeriodSeconds", -1) != 0;
}

reknit_status rk_replace_unreachable_pods(rk_pass *pass, rk_taints *unreachable, rk_error *error) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        const char *name = rk_json_text(pod, "spec.nodeName");
        if (!is_replaceable(pod) || !rk_taints_lookup(unreachable, name)[0]) {
            continue;
        }
        /* The node may have lost only the API server, while its worker trains on. */
        if (holds_slot(pass->ring, pod) && !rk_is_being_deleted(pod)) {
            pass->again = true;
            continue;
        }
        cJSON *node = NULL;
        RK_TRY(rk_api_get(&(rk_api){.kube = pass->api->kube}, &RK_NODE, name, &node, error));
        bool still = rk_taints_match(unreachable, node)[0];
        cJSON_Delete(node);
        if (still) {
            RK_TRY(rk_replace_pod(pass, pod, "its node is unreachable", error));
        }
    }
    return REKNIT_OK;
}
