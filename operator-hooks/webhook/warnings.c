#include "webhook/warnings.h"

#include <inttypes.h>

#include "common/edit.h"
#include "webhook/template.h"

enum {
    AMPLE_GRACE_SECONDS = 16 /* the least that leaves the usual notice period */
};

#define QUEUE_LABEL "kueue.x-k8s.io/queue-name"

static bool matches_exit_code(const cJSON *rule) {
    const cJSON *values = rk_json_get(rule, "onExitCodes.values");
    bool listed = false;
    const cJSON *value = NULL;
    cJSON_ArrayForEach(value, values) {
        listed = listed || value->valueint == REKNIT_EXIT_RESTART;
    }
    return rk_json_is(rule, "onExitCodes.operator", listed ? "In" : "NotIn");
}

static bool matches_disruption(const cJSON *rule) {
    const cJSON *conditions = rk_json_member(rule, "onPodConditions");
    const cJSON *condition = NULL;
    cJSON_ArrayForEach(condition, conditions) {
        if (rk_json_is(condition, "type", "DisruptionTarget") &&
            !rk_json_is(condition, "status", "False")) {
            return true;
        }
    }
    return false;
}

/* The first rule that matches decides. */
static bool fails_on(const cJSON *job, bool (*matches)(const cJSON *rule)) {
    const cJSON *rules = rk_json_get(job, "spec.podFailurePolicy.rules");
    const cJSON *rule = NULL;
    cJSON_ArrayForEach(rule, rules) {
        if (matches(rule)) {
            return rk_json_is(rule, "action", "FailJob") || rk_json_is(rule, "action", "FailIndex");
        }
    }
    return false;
}

static void warn_of_suspension(cJSON *response, const cJSON *job, const rk_settings *settings) {
    if (!settings->checkpoint_dir[0] &&
        (rk_label_of(job, QUEUE_LABEL)[0] || rk_json_true(job, "spec.suspend"))) {
        rk_json_put_text(
            rk_edit_array(response, "warnings"), NULL,
            "a queue that suspends this job deletes all its pods, and with no " RK_ANNOTATION_PREFIX
            "checkpoint-dir it cannot resume");
    }
}

void rk_warn_of_job(cJSON *response, const cJSON *job, const rk_settings *settings) {
    if (fails_on(job, matches_exit_code) || fails_on(job, matches_disruption)) {
        rk_json_put_format(rk_edit_array(response, "warnings"), NULL,
                           "podFailurePolicy fails the Job at a preemption; first ignore exit code "
                           "%d and DisruptionTarget",
                           REKNIT_EXIT_RESTART);
    }
    warn_of_suspension(response, job, settings);
}

/* A Job that is made again by itself stays in the same attempt, and so gets the same Ring. */
static bool restarts_single_jobs(const cJSON *set) {
    const cJSON *rules = rk_json_get(set, "spec.failurePolicy.rules");
    const cJSON *rule = NULL;
    cJSON_ArrayForEach(rule, rules) {
        if (rk_json_is(rule, "action", "RestartJob") ||
            rk_json_is(rule, "action", "RestartJobAndIgnoreMaxRestarts")) {
            return true;
        }
    }
    return false;
}

void rk_warn_of_job_set(cJSON *response, const cJSON *set) {
    const cJSON *parts = rk_json_get(set, "spec.replicatedJobs");
    const cJSON *part = NULL;
    cJSON_ArrayForEach(part, parts) {
        rk_settings settings;
        rk_error ignored;
        if (rk_template_read(rk_json_get(part, "template.spec.template"), &settings, &ignored) !=
                REKNIT_OK ||
            !settings.enabled) {
            continue;
        }
        warn_of_suspension(response, set, &settings);
        if (restarts_single_jobs(set)) {
            rk_json_put_text(rk_edit_array(response, "warnings"), NULL,
                             "a Job that RestartJob makes again joins the failed Ring, and fails "
                             "again; use RestartJobSet");
        }
        return;
    }
}

void rk_warn_of_group_restarts(cJSON *response, const cJSON *set) {
    const cJSON *group = rk_json_get(set, "spec.leaderWorkerTemplate");
    const cJSON *workers = rk_json_member(group, "workerTemplate");
    rk_settings settings;
    rk_error ignored;
    if (rk_template_read(workers, &settings, &ignored) == REKNIT_OK && settings.enabled &&
        !rk_json_is(group, "restartPolicy", "None") &&
        !rk_json_is(group, "restartPolicy", "Default")) {
        rk_json_put_text(rk_edit_array(response, "warnings"), NULL,
                         "the loss of one pod recreates its whole group, with all that it holds; "
                         "set restartPolicy to None");
    }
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
