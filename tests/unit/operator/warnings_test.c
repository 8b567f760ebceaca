#include <criterion/criterion.h>
#include <string.h>

#include "support.h"

#define METADATA "'metadata':{'annotations':{'reknit.dev/enabled':'true'%s}}"
#define TRAINER "'containers':[{'name':'t','volumeMounts':[{'name':'v','mountPath':'/c'}]}]"
#define VOLUME "'volumes':[{'name':'v','persistentVolumeClaim':{'claimName':'c'}}]"
#define POD METADATA ",'spec':{%s" TRAINER "," VOLUME "}"

static cJSON *workload(const char *spec, const char *annotations, const char *pod_spec) {
    return json("{'spec':{%s,'template':{" POD "}}}", spec, annotations, pod_spec);
}

/* NULL `words` expects no warning. */
static void expect_warning(const char *kind, const cJSON *object, const char *words) {
    const cJSON *reply = kept(rk_admit(&ADMISSION, review_of(kind, object)));
    cr_assert(rk_json_true(reply, "response.allowed"));
    const cJSON *warnings = rk_json_get(reply, "response.warnings");
    cr_assert_eq(cJSON_GetArraySize(warnings), words ? 1 : 0, "%s", words ? words : "none");
    if (words) {
        const char *text = warnings->child->valuestring;
        cr_assert(strstr(text, words), "%s", text);
        cr_assert_leq(strlen(text), 120, "Kubernetes may cut it short: %s", text);
    }
}

#define RULES(rules) "'parallelism':2,'podFailurePolicy':{'rules':[" rules "]}"
#define ON_CODES(action, operator, codes)                                                          \
    "{'action':'" action "','onExitCodes':{'operator':'" operator"','values':[" codes "]}}"

Test(warnings, a_job_that_a_preemption_or_a_suspension_would_end) {
    const char *const cases[][2] = {
        {"'parallelism':2,'backoffLimit':0", NULL},
        {RULES(ON_CODES("FailJob", "In", "42")), NULL},
        {RULES(ON_CODES("FailJob", "NotIn", "0")), "first ignore exit code 75"},
        {RULES(ON_CODES("Ignore", "In", "75") "," ON_CODES("FailJob", "NotIn", "0")), NULL},
        {RULES("{'action':'FailIndex','onPodConditions':[{'type':'DisruptionTarget'}]}"),
         "fails the Job at a preemption"},
        {"'parallelism':2,'suspend':true", "it cannot resume"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cJSON *job = workload(cases[i][0], "", "");
        expect_warning("Job", job, cases[i][1]);
        cJSON *cron = json("{}");
        rk_json_put(rk_json_put_object(cron, "spec"), "jobTemplate", rk_json_copy(job));
        expect_warning("CronJob", cron, cases[i][1]);
    }
    expect_warning(
        "Job", workload("'parallelism':2,'suspend':true", ",'reknit.dev/checkpoint-dir':'/c'", ""),
        NULL);
}

Test(warnings, a_job_set_that_is_suspended_or_restarts_single_jobs) {
    const char *const cases[][2] = {
        {"'failurePolicy':{'rules':[{'action':'RestartJobSet'}]}", NULL},
        {"'failurePolicy':{'rules':[{'action':'RestartJob'}]}", "use RestartJobSet"},
        {"'suspend':true", "it cannot resume"}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        expect_warning("JobSet",
                       json("{'spec':{%s,'replicatedJobs':[{},{'template':{'spec':{'template':{" POD
                            "}}}}]}}",
                            cases[i][0], "", ""),
                       cases[i][1]);
    }
}

Test(warnings, a_leader_worker_set_that_recreates_its_groups) {
    const char *const cases[][2] = {{"RecreateGroupOnPodRestart", "set restartPolicy to None"},
                                    {"None", NULL}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        expect_warning(
            "LeaderWorkerSet",
            json("{'spec':{'leaderWorkerTemplate':{'restartPolicy':'%s','workerTemplate':{" POD
                 "}}}}",
                 cases[i][0], "", ""),
            cases[i][1]);
    }
}

Test(warnings, a_short_grace_period) {
    expect_warning("StatefulSet",
                   workload("'replicas':2", "", "'terminationGracePeriodSeconds':15,"),
                   "terminationGracePeriodSeconds is 15");
    expect_warning("StatefulSet",
                   workload("'replicas':2", "", "'terminationGracePeriodSeconds':16,"), NULL);
    expect_warning("Pod",
                   json("{" POD "}", ",'reknit.dev/job':'j','reknit.dev/workers':'4'",
                        "'terminationGracePeriodSeconds':1,"),
                   "terminationGracePeriodSeconds is 1");
}

Test(warnings, one_worker_with_no_checkpoint_dir) {
    const char *const cases[][3] = {
        {"'replicas':1", "", "one worker"},
        {"'replicas':2", ",'reknit.dev/workers':'1'", "one worker"},
        {"'replicas':1", ",'reknit.dev/workers':'2'", NULL},
        {"'replicas':1", ",'reknit.dev/job':'j'", NULL},
        {"'replicas':1", ",'reknit.dev/checkpoint-dir':'/c'", NULL},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        expect_warning("Deployment", workload(cases[i][0], cases[i][1], ""), cases[i][2]);
    }
}
