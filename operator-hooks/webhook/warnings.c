#include "webhook/warnings.h"

#include <inttypes.h>

#include "common/edit.h"

enum {
    DEFAULT_BACKOFF_LIMIT = 6,
    AMPLE_BACKOFF_LIMIT = 10,
    AMPLE_GRACE_SECONDS = 16, /* the least that leaves the usual notice period */
};

/* Whoever wrote such a rule has chosen which failures count. */
static bool ignores_failures(const cJSON *job) {
    const cJSON *rules = rk_json_get(job, "spec.podFailurePolicy.rules");
    const cJSON *rule = NULL;
    cJSON_ArrayForEach(rule, rules) {
        if (rk_json_is(rule, "action", "Ignore")) {
            return true;
        }
    }
    return false;
}

static void warn_if_low(cJSON *response, const cJSON *job, const char *field, int64_t fallback) {
    int64_t limit = rk_json_integer(rk_json_member(job, "spec"), field, fallback);
    if (limit < AMPLE_BACKOFF_LIMIT) {
        rk_json_put_format(rk_edit_array(response, "warnings"), NULL,
                           "%s is %" PRId64 ", and each preempted pod counts against it; "
                           "raise it, or the Job may fail",
                           field, limit);
    }
}

void rk_warn_of_backoff(cJSON *response, const cJSON *job) {
    if (ignores_failures(job)) {
        return;
    }
    /* The API server fills in a Job's default, but not that of a CronJob's template. */
    bool per_index = cJSON_IsNumber(rk_json_get(job, "spec.backoffLimitPerIndex"));
    warn_if_low(response, job, "backoffLimit", per_index ? INT32_MAX : DEFAULT_BACKOFF_LIMIT);
    warn_if_low(response, job, "backoffLimitPerIndex", INT32_MAX);
}

void rk_warn_of_pod(cJSON *response, const cJSON *pod, const rk_settings *settings,
                    int64_t workers) {
    int64_t grace = rk_json_integer(pod, "spec.terminationGracePeriodSeconds", AMPLE_GRACE_SECONDS);
    if (grace < AMPLE_GRACE_SECONDS) {
        rk_json_put_format(rk_edit_array(response, "warnings"), NULL,
                           "terminationGracePeriodSeconds is %" PRId64
                           ", which may cut a preempted worker's hand-over short; use %d or more",
                           grace, AMPLE_GRACE_SECONDS);
    }
    if (workers == 1 && !settings->checkpoint_dir[0]) {
        rk_json_put_text(rk_edit_array(response, "warnings"), NULL,
                         "the job has one worker and no " RK_ANNOTATION_PREFIX
                         "checkpoint-dir, so the loss of its pod can lose all progress");
    }
}
