#include "controller/jobs.h"

#include <inttypes.h>

#include "common/backoff_limit.h"
#include "common/edit.h"
#include "common/owners.h"
#include "common/ring.h"
#include "controller/lost_pods.h"

enum {
    /* Ending a Job deletes its running pods, logs and all, so they first get time to exit. */
    EXIT_GRACE_MS = 15000,
    /* After finalize, other trainers may be saving the model. Below the kubelet's longest back-off,
     * since each restart of the container that failed begins the wait again. */
    SAVING_GRACE_MS = 4 * 60 * 1000
};

/* A deadline ends a Job whatever its backoffLimit and podFailurePolicy say. */
static reknit_status end_job(const rk_pass *pass, const cJSON *job, const char *verb,
                             rk_error *error) {
    cJSON *changes = rk_json_new_object();
    rk_json_put_integer(rk_json_put_object(changes, "spec"), "activeDeadlineSeconds", 1);
    RK_TRY(rk_api_patch(pass->api, &RK_JOB, job, changes, error));
    rk_pass_log(pass, RK_INFO, "job_ended", verb, &RK_JOB, job);
    return REKNIT_OK;
}

static int64_t count_restarts(const cJSON *pod, const char *list) {
    const cJSON *statuses = rk_json_get(pod, list);
    int64_t restarts = 0;
    const cJSON *status = NULL;
    cJSON_ArrayForEach(status, statuses) {
        restarts += rk_json_integer(status, "restartCount", 0);
    }
    return restarts;
}

/* Once the Ring has formed, a container's restart is a recovery, and the sidecars bound those. */
static int64_t count_failures(const rk_pass *pass, const cJSON *job) {
    bool restarts_count = rk_json_integer(pass->ring, "status.epoch", 0) == 0 &&
                          rk_json_is(job, "spec.template.spec.restartPolicy", "OnFailure");
    int64_t failures = 0;
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        if (!rk_json_is(rk_controller_of(pod), "uid", rk_json_text(job, "metadata.uid"))) {
            continue;
        }
        failures += rk_pod_failed_by_itself(pod);
        if (restarts_count) {
            failures += count_restarts(pod, "status.initContainerStatuses") +
                        count_restarts(pod, "status.containerStatuses");
        }
    }
    /* The policy may ignore some of them. */
    return rk_json_get(job, "spec.podFailurePolicy")
               ? RK_MIN(failures, rk_json_integer(job, "status.failed", 0))
               : failures;
}

/* For a Job that was made while the webhook did not answer. */
static reknit_status lift_limit(const rk_pass *pass, const cJSON *job, rk_error *error) {
    int64_t limit = rk_json_integer(job, "spec.backoffLimit", INT32_MAX);
    if (limit == INT32_MAX) {
        return REKNIT_OK;
    }
    cJSON *changes = rk_json_new_object();
    rk_json_put_integer(rk_json_put_object(changes, "spec"), "backoffLimit", limit);
    rk_backoff_limit_lift(changes, job);
    return rk_api_patch(pass->api, &RK_JOB, job, changes, error);
}

static reknit_status reconcile_job(rk_pass *pass, const cJSON *job, rk_error *error) {
    if (!job || rk_has_ended(job) || rk_json_integer(job, "spec.activeDeadlineSeconds", -1) == 1) {
        return REKNIT_OK;
    }
    if (rk_ring_failed(pass->ring)) {
        int64_t grace_ms =
            rk_json_true(pass->ring, "status.afterFinalize") ? SAVING_GRACE_MS : EXIT_GRACE_MS;
        if (rk_pass_has_live_pods(pass) && pass->quiet_ms < grace_ms) {
            pass->again = true;
            return REKNIT_OK;
        }
        return end_job(pass, job, "the Ring has failed, so ended", error);
    }
    int64_t failures = count_failures(pass, job);
    int64_t limit = rk_backoff_limit_wanted(job);
    if (failures <= limit) {
        return lift_limit(pass, job, error);
    }
    const char *name = rk_json_text(job, "metadata.name");
    rk_pass_warn(pass, "BackoffLimitExceeded", name,
                 "Ending the Job %s: its pods have failed %" PRId64
                 " times, preemptions aside, and its backoffLimit is %" PRId64 ".",
                 name, failures, limit);
    return end_job(pass, job, "its pods have failed too often, so ended", error);
}

static reknit_status reconcile_listed_jobs(rk_pass *pass, const cJSON *references,
                                           rk_error *error) {
    const cJSON *reference = NULL;
    cJSON_ArrayForEach(reference, references) {
        if (rk_is_kind(reference, &RK_JOB)) {
            cJSON *job = NULL;
            RK_TRY(rk_owner_get(pass->api, reference, &job, error));
            reknit_status status = reconcile_job(pass, job, error);
            cJSON_Delete(job);
            RK_TRY(status);
        }
    }
    return REKNIT_OK;
}

/* The Jobs of a JobSet do not own its Ring, and are known by their pods. */
reknit_status rk_reconcile_jobs(rk_pass *pass, rk_error *error) {
    const cJSON *owners = rk_json_get(pass->ring, "metadata.ownerReferences");
    cJSON *references = owners ? rk_json_copy(owners) : rk_json_new_array();
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        if (rk_is_kind(references->child, &RK_JOB_SET) && rk_controller_of(pod)) {
            rk_owners_add(references, rk_controller_of(pod));
        }
    }
    reknit_status status = reconcile_listed_jobs(pass, references, error);
    cJSON_Delete(references);
    return status;
}
