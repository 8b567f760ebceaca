#include "family.h"

#include <string.h>
#include <strings.h>

#include "config/values.h"
#include "owners.h"
#include "template.h"

#define JOB_SET "jobset.sigs.k8s.io/"
#define KUBEFLOW "training.kubeflow.org/"
#define GROUP "leaderworkerset.sigs.k8s.io/"

enum {
    MOST_PODS = 1000000 /* far beyond any job, and small enough to multiply */
};

static const char *entry_of(const cJSON *object, const char *map, const char *key) {
    const char *text = cJSON_GetStringValue(rk_json_member(rk_json_get(object, map), key));
    return text ? text : "";
}

static const char *label_of(const cJSON *object, const char *key) {
    return entry_of(object, "metadata.labels", key);
}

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

static void identify(rk_family *family, const cJSON *head, const char *name, const char *revision) {
    family->head = rk_json_copy(head);
    rk_text_copy(family->name, sizeof family->name, name);
    rk_text_copy(family->revision, sizeof family->revision, revision);
}

/* A restart makes every Job anew, mostly because the Ring has failed, so it begins a new job. */
static void read_job_set(const cJSON *set, const cJSON *pod, const rk_settings *settings,
                         rk_family *family) {
    int64_t job = number_in(label_of(pod, JOB_SET "job-index"));
    int64_t within = number_in(entry_of(pod, "metadata.annotations", RK_JOB_INDEX));
    const cJSON *parts = rk_json_get(set, "spec.replicatedJobs");
    const cJSON *part = NULL;
    cJSON_ArrayForEach(part, parts) {
        bool own = rk_json_is(part, "name", label_of(pod, JOB_SET "replicatedjob-name"));
        int64_t each = bounded(rk_workload_width(rk_json_get(part, "template")));
        if (own && job >= 0 && within >= 0 && within < each) {
            family->index = family->width + job * each + within;
        }
        if (own || takes_part(rk_json_get(part, "template.spec.template"), settings)) {
            family->width += bounded(rk_json_integer(part, "replicas", 1)) * each;
        }
    }
}

static reknit_status find_job_set(const rk_api *api, const cJSON *pod, const rk_settings *settings,
                                  const cJSON *head, rk_family *family, rk_error *error) {
    cJSON *set = NULL;
    RK_TRY(rk_owner_require(api, head, &set, error));
    identify(family, head, rk_json_text(head, "name"), label_of(pod, JOB_SET "restart-attempt"));
    read_job_set(set, pod, settings, family);
    cJSON_Delete(set);
    return REKNIT_OK;
}

/* The controller takes a replica type in any case, and labels pods with it in lower case. */
static void read_pytorch_job(const cJSON *job, const cJSON *pod, const rk_settings *settings,
                             rk_family *family) {
    static const char *const types[] = {"master", "worker"};
    const cJSON *head = rk_controller_of(pod);
    identify(family, head, rk_json_text(head, "name"), "");
    int64_t within = number_in(label_of(pod, KUBEFLOW "replica-index"));
    for (size_t i = 0; i < RK_COUNT(types); i++) {
        const cJSON *part =
            cJSON_GetObjectItem(rk_json_get(job, "spec.pytorchReplicaSpecs"), types[i]);
        bool own = strcasecmp(types[i], label_of(pod, KUBEFLOW "replica-type")) == 0;
        if (own && within >= 0) {
            family->index = family->width + within;
        }
        if (part && (own || takes_part(rk_json_get(part, "template"), settings))) {
            family->width += bounded(rk_json_integer(part, "replicas", 1));
        }
    }
}

/* One StatefulSet, named as the LeaderWorkerSet, runs all the leaders. Each leader has another,
 * named as itself, for its workers, whose ordinals begin at 1. The labels group-index and a
 * worker's worker-index come from a webhook that may be called after ours, so they are not used. */
static void read_group(const cJSON *leaders, const cJSON *pod, const rk_settings *settings,
                       const cJSON *owner, rk_family *family) {
    bool leads = rk_json_is(owner, "metadata.uid", rk_json_text(leaders, "metadata.uid"));
    identify(family, rk_controller_of(leaders), rk_json_text(leads ? pod : owner, "metadata.name"),
             label_of(pod, GROUP "template-revision-hash"));
    family->width = bounded(number_in(entry_of(pod, "metadata.annotations", GROUP "size")));
    family->index = leads ? 0 : number_in(label_of(pod, RK_STATEFUL_SET_INDEX));
    if (!leads && !takes_part(rk_json_get(leaders, "spec.template"), settings)) {
        family->width = bounded(family->width - 1);
        family->index = RK_MAX(family->index - 1, -1);
    }
}

static reknit_status find_group(const rk_api *api, const cJSON *pod, const rk_settings *settings,
                                const cJSON *owner, rk_family *family, rk_error *error) {
    const char *name = label_of(pod, GROUP "name");
    cJSON *leaders = NULL;
    RK_TRY(rk_api_get(api, &RK_STATEFUL_SET, name, &leaders, error));
    if (rk_is_kind(rk_controller_of(leaders), &RK_LEADER_WORKER_SET)) {
        read_group(leaders, pod, settings, owner, family);
    }
    cJSON_Delete(leaders);
    if (!family->head && !settings->job[0]) {
        return RK_FAIL(
            error, REKNIT_INVALID,
            "the LeaderWorkerSet %s has no StatefulSet of leaders, so the pod's group is "
            "unknown; use groupIdentity Ordinal, or set " RK_ANNOTATION_PREFIX
            "job and " RK_ANNOTATION_PREFIX "workers",
            name);
    }
    return REKNIT_OK;
}

reknit_status rk_family_find(const rk_api *api, const cJSON *pod, const rk_settings *settings,
                             const cJSON *owner, rk_family *family, rk_error *error) {
    *family = (rk_family){.index = -1};
    if (rk_is_kind(rk_controller_of(owner), &RK_JOB_SET)) {
        return find_job_set(api, pod, settings, rk_controller_of(owner), family, error);
    }
    if (rk_is_kind(owner, &RK_PYTORCH_JOB)) {
        read_pytorch_job(owner, pod, settings, family);
    } else if (owner && label_of(pod, GROUP "name")[0]) {
        return find_group(api, pod, settings, owner, family, error);
    }
    return REKNIT_OK;
}

bool rk_family_includes(const cJSON *workload) {
    return rk_is_kind(rk_controller_of(workload), &RK_JOB_SET) ||
           label_of(rk_json_get(workload, "spec.template"), GROUP "name")[0];
}

reknit_status rk_family_is_superseded(const rk_api *api, const cJSON *head, const char *revision,
                                      bool *superseded, rk_error *error) {
    cJSON *leaders = NULL;
    RK_TRY(rk_api_get(api, &RK_STATEFUL_SET, rk_json_text(head, "name"), &leaders, error));
    const cJSON *template = rk_json_get(leaders, "spec.template");
    *superseded =
        template && strcmp(label_of(template, GROUP "template-revision-hash"), revision) != 0;
    cJSON_Delete(leaders);
    return REKNIT_OK;
}
