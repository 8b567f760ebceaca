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

Test(warnings, a_low_backoff_limit) {
    const char *const cases[][2] = {
        {"'parallelism':2", "backoffLimit is 6"},
        {"'parallelism':2,'backoffLimit':9", "backoffLimit is 9"},
        {"'parallelism':2,'backoffLimit':10", NULL},
        {"'parallelism':2,'backoffLimitPerIndex':0", "backoffLimitPerIndex is 0"},
        {"'parallelism':2,'backoffLimitPerIndex':10", NULL},
        {"'parallelism':2,'podFailurePolicy':{'rules':[{'action':'Ignore'}]}", NULL},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cJSON *job = workload(cases[i][0], "", "");
        expect_warning("Job", job, cases[i][1]);
        cJSON *cron = json("{}");
        rk_json_put(rk_json_put_object(cron, "spec"), "jobTemplate", rk_json_copy(job));
        expect_warning("CronJob", cron, cases[i][1]);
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
