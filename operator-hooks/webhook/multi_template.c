#include "webhook/multi_template.h"

#include <string.h>
#include <strings.h>

#include "common/edit.h"
#include "common/owners.h"
#include "common/pod.h"
#include "config/values.h"

#define JOB_SET "jobset.sigs.k8s.io/"
#define KUBEFLOW "training.kubeflow.org/"
#define GROUP "leaderworkerset.sigs.k8s.io/"

enum {
    MOST_PODS = 1000000 /* far beyond any job, and small enough to multiply */
};

/* -1 if it is none. */
static int64_t number_in(const char *text) {
    uint32_t number = 0;
    rk_error ignored;
    return rk_parse_count(text, 0, MOST_PODS, &number, &ignored) == REKNIT_OK ? (int64_t)number
                                                                              : -1;
}

static int64_t bounded(int64_t count) {
    return RK_MAX(RK_MIN(count, MOST_PODS), 0);
}

/* A template with a mistake counts: its pods come once that is mended. */
static bool takes_part(const cJSON *template, const rk_settings *own) {
    rk_settings settings = rk_settings_default();
    const char *enabled = rk_annotation(template, "enabled");
    const char *job = rk_annotation(template, "job");
    rk_error ignored;
    return enabled &&
           (rk_parse_bool(enabled, &settings.enabled, &ignored) != REKNIT_OK || settings.enabled) &&
           (!job ||
            rk_settings_set(&settings, RK_IN_ANNOTATION, "job", job, &ignored) == REKNIT_OK) &&
           strcmp(settings.job, own->job) == 0;
}

static void identify(rk_multi_template *multi, const cJSON *parent, const char *name,
                     const char *revision) {
    multi->workload = rk_json_copy(parent);
    rk_text_copy(multi->name, sizeof multi->name, name);
    rk_text_copy(multi->revision, sizeof multi->revision, revision);
}

/* A restart makes every Job anew, mostly because the Ring has failed, so it begins a new job. */
static void read_job_set(const cJSON *set, const cJSON *pod, const rk_settings *settings,
                         rk_multi_template *multi) {
    int64_t job = number_in(rk_label_of(pod, JOB_SET "job-index"));
    int64_t within = number_in(rk_annotation_of(pod, RK_JOB_INDEX));
    const cJSON *parts = rk_json_get(set, "spec.replicatedJobs");
    const cJSON *part = NULL;
    cJSON_ArrayForEach(part, parts) {
        bool own = rk_json_is(part, "name", rk_label_of(pod, JOB_SET "replicatedjob-name"));
        int64_t each = bounded(rk_workload_pod_count(rk_json_get(part, "template")));
        if (own && job >= 0 && within >= 0 && within < each) {
            multi->index = multi->pod_count + job * each + within;
        }
        if (own || takes_part(rk_json_get(part, "template.spec.template"), settings)) {
            multi->pod_count += bounded(rk_json_integer(part, "replicas", 1)) * each;
        }
    }
}

static reknit_status find_job_set(const rk_api *api, const cJSON *pod, const rk_settings *settings,
                                  const cJSON *parent, rk_multi_template *multi, rk_error *error) {
    cJSON *set = NULL;
    RK_TRY(rk_owner_require(api, parent, &set, error));
    identify(multi, parent, rk_json_text(parent, "name"),
             rk_label_of(pod, JOB_SET "restart-attempt"));
    read_job_set(set, pod, settings, multi);
    cJSON_Delete(set);
    return REKNIT_OK;
}

/* The controller takes a replica type in any case, and labels pods with it in lower case. */
static void read_pytorch_job(const cJSON *job, const cJSON *pod, const rk_settings *settings,
                             rk_multi_template *multi) {
    static const char *const types[] = {"master", "worker"};
    const cJSON *parent = rk_controller_of(pod);
    identify(multi, parent, rk_json_text(parent, "name"), "");
    int64_t within = number_in(rk_label_of(pod, KUBEFLOW "replica-index"));
    for (size_t i = 0; i < RK_COUNT(types); i++) {
        const cJSON *part =
            cJSON_GetObjectItem(rk_json_get(job, "spec.pytorchReplicaSpecs"), types[i]);
        bool own = strcasecmp(types[i], rk_label_of(pod, KUBEFLOW "replica-type")) == 0;
        if (own && within >= 0) {
            multi->index = multi->pod_count + within;
        }
        if (part && (own || takes_part(rk_json_get(part, "template"), settings))) {
            multi->pod_count += bounded(rk_json_integer(part, "replicas", 1));
        }
    }
}

/* One StatefulSet, named as the LeaderWorkerSet, runs all the leaders. Each leader has another,
 * named as itself, for its workers, whose ordinals begin at 1. The labels group-index and a
 * worker's worker-index come from a webhook that may be called after ours, so they are not used. */
static void read_group(const cJSON *leaders, const cJSON *pod, const rk_settings *settings,
                       const cJSON *owner, rk_multi_template *multi) {
    bool leads = rk_json_is(owner, "metadata.uid", rk_json_text(leaders, "metadata.uid"));
    identify(multi, rk_controller_of(leaders), rk_json_text(leads ? pod : owner, "metadata.name"),
             rk_label_of(pod, RK_GROUP_REVISION));
    multi->pod_count = bounded(number_in(rk_annotation_of(pod, GROUP "size")));
    const char *ordinal = strrchr(multi->name, '-');
    multi->group = ordinal ? number_in(ordinal + 1) : 0;
    multi->index = leads ? 0 : number_in(rk_label_of(pod, RK_STATEFUL_SET_INDEX));
    if (!leads && !takes_part(rk_json_get(leaders, "spec.template"), settings)) {
        multi->pod_count = bounded(multi->pod_count - 1);
        multi->index = RK_MAX(multi->index - 1, -1);
    }
}

static reknit_status find_group(const rk_api *api, const cJSON *pod, const rk_settings *settings,
                                const cJSON *owner, rk_multi_template *multi, rk_error *error) {
    const char *name = rk_label_of(pod, GROUP "name");
    cJSON *leaders = NULL;
    RK_TRY(rk_api_get(api, &RK_STATEFUL_SET, name, &leaders, error));
    if (rk_is_kind(rk_controller_of(leaders), &RK_LEADER_WORKER_SET)) {
        read_group(leaders, pod, settings, owner, multi);
    }
    cJSON_Delete(leaders);
    if (!multi->workload && !settings->job[0]) {
        return RK_FAIL(
            error, REKNIT_INVALID,
            "the LeaderWorkerSet %s has no StatefulSet of leaders, so the pod's group is "
            "unknown; use groupIdentity Ordinal, or set " RK_ANNOTATION_PREFIX
            "job and " RK_ANNOTATION_PREFIX "workers",
            name);
    }
    return REKNIT_OK;
}

reknit_status rk_multi_template_find(const rk_api *api, const cJSON *pod,
                                     const rk_settings *settings, const cJSON *owner,
                                     rk_multi_template *multi, rk_error *error) {
    *multi = (rk_multi_template){.index = -1};
    if (rk_is_kind(rk_controller_of(owner), &RK_JOB_SET)) {
        return find_job_set(api, pod, settings, rk_controller_of(owner), multi, error);
    }
    if (rk_is_kind(owner, &RK_PYTORCH_JOB)) {
        read_pytorch_job(owner, pod, settings, multi);
    } else if (owner && rk_label_of(pod, GROUP "name")[0]) {
        return find_group(api, pod, settings, owner, multi, error);
    }
    return REKNIT_OK;
}

bool rk_multi_template_includes(const cJSON *workload) {
    return rk_is_kind(rk_controller_of(workload), &RK_JOB_SET) ||
           rk_label_of(rk_json_get(workload, "spec.template"), GROUP "name")[0];
}
