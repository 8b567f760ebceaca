#include "controller/pod_problems.h"

#include <ctype.h>
#include <string.h>

#include "common/edit.h"
#include "common/owners.h"
#include "common/pod.h"
#include "common/ring.h"
#include "controller/lost_pods.h"

/* Kubernetes drops an Event after an hour, so the Ring keeps the text too. */
#define TRAINER_LOG "reknit.dev/trainer-log"

bool rk_pod_is_unschedulable(const cJSON *pod) {
    return !rk_is_being_deleted(pod) &&
           rk_json_is(rk_condition(pod, "PodScheduled", "False"), "reason", "Unschedulable");
}

bool rk_pod_is_restarting(const cJSON *pod) {
    for (const char *const *list = RK_CONTAINER_STATUSES; *list; list++) {
        const cJSON *statuses = rk_json_get(pod, *list);
        const cJSON *status = NULL;
        cJSON_ArrayForEach(status, statuses) {
            if (rk_json_get(status, "lastState.terminated") &&
                !rk_json_get(status, "state.running")) {
                return true;
            }
        }
    }
    return false;
}

static void report_unschedulable(const rk_pass *pass) {
    const cJSON *first = NULL;
    int count = 0;
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        if (rk_pod_is_unschedulable(pod)) {
            first = first ? first : pod;
            count++;
        }
    }
    if (first) {
        rk_pass_warn(pass, "PodUnschedulable", rk_json_text(first, "metadata.uid"),
                     "No node fits %d of the job's pods, such as %s: %s", count,
                     rk_json_text(first, "metadata.name"),
                     rk_json_text(rk_condition(first, "PodScheduled", "False"), "message"));
    }
}

/* The end of its log, or "". A container that is started again after the job's failure says little.
 */
static const char *last_lines(const cJSON *pod) {
    const rk_settings defaults = rk_settings_default();
    const cJSON *status = rk_find_named(rk_json_get(pod, "status.containerStatuses"),
                                        rk_json_text(rk_pod_trainer(pod, &defaults), "name"));
    const char *latest = rk_json_text(status, "state.terminated.message");
    const char *earlier = rk_json_text(status, "lastState.terminated.message");
    return strlen(latest) > strlen(earlier) ? latest : earlier;
}

static bool is_named_in(const char *text, const cJSON *pod) {
    const char *name = rk_json_text(pod, "metadata.name");
    const char *found = strstr(text, name);
    return found && !isalnum((unsigned char)found[strlen(name)]);
}

/* The pod that the Ring's reason names, or else one that has failed. */
static const cJSON *find_failed_pod(const rk_pass *pass) {
    bool failed = rk_ring_failed(pass->ring);
    const cJSON *found = NULL;
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        if (failed && is_named_in(rk_json_text(pass->ring, "status.reason"), pod)) {
            return pod;
        }
        if (!found && last_lines(pod)[0] && (failed || rk_pod_failed_by_itself(pod))) {
            found = pod;
        }
    }
    return found;
}

reknit_status rk_report_pod_problems(const rk_pass *pass, rk_error *error) {
    report_unschedulable(pass);
    const cJSON *pod = rk_annotation_of(pass->ring, TRAINER_LOG)[0] ? NULL : find_failed_pod(pass);
    if (!pod || !last_lines(pod)[0]) {
        return REKNIT_OK;
    }
    const char *name = rk_json_text(pod, "metadata.name");
    rk_pass_warn(pass, "TrainerLog", name, "The trainer of %s ended with:\n%s", name,
                 last_lines(pod));
    if (!rk_ring_ended(pass->ring)) {
        return REKNIT_OK;
    }
    cJSON *changes = rk_json_new_object();
    rk_json_put_format(rk_json_put_object(rk_json_put_object(changes, "metadata"), "annotations"),
                       TRAINER_LOG, "%s:\n%s", name, last_lines(pod));
    return rk_api_patch(pass->api, &RK_RING, pass->ring, changes, error);
}
