#include "webhook/admission.h"

#include <inttypes.h>

#include "base/text.h"
#include "common/backoff_limit.h"
#include "common/edit.h"
#include "common/owners.h"
#include "common/ring.h"
#include "webhook/inject.h"
#include "webhook/multi_template.h"
#include "webhook/storage.h"
#include "webhook/warnings.h"

static reknit_status check_bare_pod(const rk_settings *settings, rk_error *error) {
    if (settings->job[0] && settings->workers) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_INVALID,
                   RK_ANNOTATION_PREFIX
                   "%s is missing: a pod with no owner needs " RK_ANNOTATION_PREFIX
                   "job, a name that the job's pods share, and " RK_ANNOTATION_PREFIX
                   "workers, their number",
                   settings->job[0] ? "workers" : "job");
}

static reknit_status check_owner(const cJSON *owner, const rk_settings *settings, rk_error *error) {
    if (rk_json_is(owner, "kind", "RayCluster") && settings->exec && settings->processes > 1) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "Reknit does not support Ray, and would start %" PRIu32
                       " Ray nodes in this pod; remove " RK_ANNOTATION_PREFIX "enabled",
                       settings->processes);
    }
    return REKNIT_OK;
}

/* Takes `changed` over. */
static void put_patch(cJSON *response, const cJSON *object, cJSON *changed) {
    cJSON *patch = rk_patch_between(object, changed);
    if (patch->child) {
        rk_buffer text = {0};
        rk_json_print(&text, patch);
        rk_json_put_text(response, "patchType", "JSONPatch");
        rk_put_base64(response, "patch", text.data, text.length);
        rk_buffer_free(&text);
    }
    cJSON_Delete(patch);
    cJSON_Delete(changed);
}

/* Every owner numbers its pods from 0, so only one owner's numbers can name slots. */
static bool is_first_owner(const cJSON *ring, const cJSON *pod) {
    const cJSON *first = cJSON_GetArrayItem(rk_json_get(ring, "metadata.ownerReferences"), 0);
    return first && rk_json_is(rk_controller_of(pod), "uid", rk_json_text(first, "uid"));
}

static void warn_if_ignored(cJSON *response, const char *name, uint32_t given, uint32_t pinned) {
    if (given && given != pinned) {
        rk_json_put_format(rk_edit_array(response, "warnings"), NULL,
                           RK_ANNOTATION_PREFIX "%s is ignored: the job began with %" PRIu32, name,
                           pinned);
    }
}

static void warn_if_unwrapped(cJSON *response, const rk_settings *settings) {
    if (settings->processes > 1 && !settings->exec) {
        rk_json_put_format(rk_edit_array(response, "warnings"), NULL,
                           RK_ANNOTATION_PREFIX
                           "exec is off, so the container must start its %" PRIu32
                           " processes itself, as " RK_SHARED_DIR "/reknit-exec would",
                           settings->processes);
    }
}

/* `kubectl debug --copy-to` keeps a pod's spec, but not its owner, nor by default its annotations.
 */
static bool is_stray_copy(const cJSON *pod) {
    return rk_is_injected(pod) && !rk_controller_of(pod) &&
           !(rk_annotation(pod, "enabled") && rk_annotation(pod, "job"));
}

static reknit_status admit_pod(const rk_admission *admission, const cJSON *request, cJSON *response,
                               rk_error *error) {
    const cJSON *pod = rk_json_member(request, "object");
    if (is_stray_copy(pod)) {
        cJSON *plain = rk_json_copy(pod);
        rk_uninject(plain);
        put_patch(response, pod, plain);
        rk_json_put_text(rk_edit_array(response, "warnings"), NULL,
                         "this copy of a worker's pod gets no Reknit sidecar, so that it cannot "
                         "take a slot in the job");
        return REKNIT_OK;
    }
    rk_settings settings;
    RK_TRY(rk_template_read(pod, &settings, error));
    if (!settings.enabled) {
        return REKNIT_OK;
    }
    if (!rk_controller_of(pod)) {
        RK_TRY(check_bare_pod(&settings, error));
    }
    RK_TRY(check_owner(rk_controller_of(pod), &settings, error));
    const rk_new_pod new_pod = {
        .namespace_name = rk_json_text(request, "namespace"),
        .pod = pod,
        .settings = &settings,
        .image = admission->image,
    };
    cJSON *ring = NULL;
    int64_t index = RK_NO_INDEX;
    RK_TRY(admission->assign_ring(admission->kube, &new_pod, &ring, &index, error));
    if (index == RK_OWN_INDEX && settings.job[0] && !is_first_owner(ring, pod)) {
        index = RK_NO_INDEX;
    }

    uint32_t workers = (uint32_t)rk_json_integer(ring, "spec.workers", 0);
    uint32_t least = rk_ring_min_workers(ring);
    warn_if_ignored(response, "workers", settings.workers, workers);
    warn_if_ignored(response, "min-workers", settings.min_workers, least);
    settings.workers = workers;
    settings.min_workers = least < workers ? least : 0;
    settings.log_format = admission->log_format;
    const char *folder = rk_json_text(ring, "spec.checkpointFolder");
    if (settings.checkpoint_dir[0] && folder[0]) {
        rk_text_append(settings.checkpoint_dir, sizeof settings.checkpoint_dir, "/%s", folder);
    }
    warn_if_unwrapped(response, &settings);
    /* An owned pod's warnings would go to its controller. Its workload gets them instead. */
    if (!rk_controller_of(pod)) {
        rk_warn_of_pod(response, pod, &settings, workers);
    }
    const rk_injection injection = {
        .settings = &settings,
        .ring = ring,
        .image_pull_policy = admission->image_pull_policy,
        .index = index,
    };
    reknit_status status = rk_settings_check(&settings, RK_IN_ANNOTATION, error);
    if (status == REKNIT_OK) {
        cJSON *injected = rk_json_copy(pod);
        rk_inject(injected, &injection);
        put_patch(response, pod, injected);
    }
    cJSON_Delete(ring);
    return status;
}

/* The workload itself, or a CronJob's Job. */
static const cJSON *pod_maker(const cJSON *workload) {
    const cJSON *job = rk_json_get(workload, "spec.jobTemplate");
    return job ? job : workload;
}

static const cJSON *template_of(const cJSON *workload) {
    return rk_json_get(pod_maker(workload), "spec.template");
}

/* Only a new workload of its own tells the job's size. Any other may have a Ring, and gives 0. */
static int64_t implied_pod_count(const cJSON *request, const rk_settings *settings) {
    const cJSON *workload = rk_json_member(request, "object");
    if (settings->workers || settings->job[0] || rk_multi_template_includes(workload) ||
        cJSON_IsObject(rk_json_member(request, "oldObject"))) {
        return 0;
    }
    return rk_workload_pod_count(pod_maker(workload));
}

static reknit_status check_workload(const cJSON *request, cJSON *response, rk_error *error) {
    const cJSON *workload = rk_json_member(request, "object");
    const cJSON *template = template_of(workload);
    /* A mistake that is already stored must not block scaling, or the removal of a finalizer. */
    if (rk_json_equal(template, template_of(rk_json_member(request, "oldObject")))) {
        return REKNIT_OK;
    }
    if (rk_annotation(workload, "enabled") && !rk_annotation(template, "enabled")) {
        rk_json_put_text(rk_edit_array(response, "warnings"), NULL,
                         RK_ANNOTATION_PREFIX
                         "enabled has no effect here; put it on the pod template");
    }
    rk_settings settings;
    RK_TRY(rk_template_read(template, &settings, error));
    if (!settings.enabled) {
        return REKNIT_OK;
    }
    warn_if_unwrapped(response, &settings);
    RK_TRY(rk_storage_check_claims(workload, &settings, error));
    RK_TRY(rk_template_check_devices(template, &settings, error));
    int64_t pod_count = implied_pod_count(request, &settings);
    int64_t workers = settings.workers;
    if (pod_count) {
        RK_TRY(rk_workers_among(&settings, rk_json_text(request, "kind.kind"), pod_count, &workers,
                                error));
    }
    rk_warn_of_job(response, pod_maker(workload), &settings);
    rk_warn_of_pod(response, template, &settings, workers);
    return REKNIT_OK;
}

/* The chart sends Jobs to a mutating webhook, and the other workloads to a validating one. */
static reknit_status admit_job(const cJSON *request, cJSON *response, rk_error *error) {
    RK_TRY(check_workload(request, response, error));
    const cJSON *job = rk_json_member(request, "object");
    const cJSON *stored = rk_json_member(request, "oldObject");
    rk_settings settings;
    if (rk_template_read(template_of(job), &settings, error) == REKNIT_OK && settings.enabled) {
        cJSON *lifted = rk_json_copy(job);
        rk_backoff_limit_lift(lifted, cJSON_IsObject(stored) ? stored : NULL);
        put_patch(response, job, lifted);
    }
    return REKNIT_OK;
}

static reknit_status admit(const rk_admission *admission, const cJSON *request, cJSON *response,
                           rk_error *error) {
    if (rk_json_is(request, "kind.kind", RK_POD.kind)) {
        return admit_pod(admission, request, response, error);
    }
    if (rk_json_is(request, "kind.kind", RK_LEADER_WORKER_SET.kind)) {
        rk_warn_of_group_restarts(response, rk_json_member(request, "object"));
        return REKNIT_OK;
    }
    if (rk_json_is(request, "kind.kind", RK_JOB_SET.kind)) {
        rk_warn_of_job_set(response, rk_json_member(request, "object"));
        return REKNIT_OK;
    }
    return rk_json_is(request, "kind.kind", RK_JOB.kind) ? admit_job(request, response, error)
                                                         : check_workload(request, response, error);
}

static void refuse(const cJSON *request, cJSON *response, reknit_status status,
                   const rk_error *error) {
    cJSON *result = rk_json_put_object(response, "status");
    rk_json_put_integer(result, "code", status == REKNIT_INVALID ? 400 : 500);
    rk_json_put_text(result, "message", error->text);

    const char *name = rk_json_text(request, "object.metadata.name");
    rk_log(
        RK_WARN, "admission_refused",
        RK_FIELDS(RK_TEXT("kind", rk_json_text(request, "kind.kind")),
                  RK_TEXT("namespace", rk_json_text(request, "namespace")),
                  RK_TEXT("name",
                          name[0] ? name : rk_json_text(request, "object.metadata.generateName"))),
        "%s", error->text);
}

cJSON *rk_admit(const rk_admission *admission, const cJSON *review) {
    const cJSON *request = rk_json_member(review, "request");
    if (!rk_json_is(review, "kind", "AdmissionReview") || rk_json_is(request, "uid", "") ||
        !cJSON_IsObject(rk_json_member(request, "object"))) {
        return NULL;
    }
    cJSON *reply = rk_json_new_object();
    rk_json_put_text(reply, "apiVersion", "admission.k8s.io/v1");
    rk_json_put_text(reply, "kind", "AdmissionReview");
    cJSON *response = rk_json_put_object(reply, "response");
    rk_json_put_text(response, "uid", rk_json_text(request, "uid"));

    rk_error error;
    reknit_status status = admit(admission, request, response, &error);
    rk_json_put_bool(response, "allowed", status == REKNIT_OK);
    if (status != REKNIT_OK) {
        refuse(request, response, status, &error);
    }
    return reply;
}
