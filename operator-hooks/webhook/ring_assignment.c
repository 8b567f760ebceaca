#include "webhook/ring_assignment.h"

#include <inttypes.h>
#include <string.h>

#include "base/signature.h"
#include "common/edit.h"
#include "common/owners.h"
#include "common/proposal.h"
#include "webhook/multi_template.h"

/* What is known of a pod's owner. All are NULL for a bare pod. */
typedef struct {
    const cJSON *reference;
    cJSON *object;     /* NULL if its kind is not known */
    cJSON *deployment; /* the owner of a ReplicaSet */
    rk_multi_template multi;
} owner_chain;

static reknit_status read_owners(const rk_api *api, const rk_new_pod *new_pod, owner_chain *owner,
                                 rk_error *error) {
    owner->reference = rk_controller_of(new_pod->pod);
    RK_TRY(rk_owner_require(api, owner->reference, &owner->object, error));
    RK_TRY(rk_multi_template_find(api, new_pod->pod, new_pod->settings, owner->object,
                                  &owner->multi, error));
    const cJSON *above = rk_controller_of(owner->object);
    return rk_is_kind(above, &RK_DEPLOYMENT)
               ? rk_owner_require(api, above, &owner->deployment, error)
               : REKNIT_OK;
}

reknit_status rk_workers_among(const rk_settings *settings, const char *kind, int64_t pod_count,
                               int64_t *workers, rk_error *error) {
    *workers = pod_count - settings->spares;
    if (settings->spares > 0 && *workers < RK_MAX(settings->min_workers, 1)) {
        return RK_FAIL(error, REKNIT_INVALID,
                       RK_ANNOTATION_PREFIX
                       "spares=\"%" PRIu32 "\": spares are among the %s's %" PRId64
                       " pods, which leaves too few workers; give it at least %" PRIu32 " pods",
                       settings->spares, kind, pod_count,
                       settings->spares + RK_MAX(settings->min_workers, 1));
    }
    if (settings->min_workers > pod_count) {
        return RK_FAIL(error, REKNIT_INVALID,
                       RK_ANNOTATION_PREFIX "min-workers=\"%" PRIu32 "\": the %s runs only %" PRId64
                                            " pods; use at most that, or set " RK_ANNOTATION_PREFIX
                                            "workers to the job's full size",
                       settings->min_workers, kind, pod_count);
    }
    rk_settings sized = *settings;
    sized.workers = (uint32_t)RK_MIN(*workers, RK_MAX_WORKERS);
    return rk_settings_check(&sized, RK_IN_ANNOTATION, error);
}

static reknit_status count_workers(const rk_new_pod *new_pod, const owner_chain *owner,
                                   int64_t *workers, rk_error *error) {
    *workers = new_pod->settings->workers;
    if (*workers > 0) {
        return REKNIT_OK;
    }
    if (!owner->object) {
        return RK_FAIL(error, REKNIT_INVALID,
                       RK_ANNOTATION_PREFIX "workers is missing, and cannot be read from a %s; "
                                            "set it to the number of pods in the job",
                       rk_json_text(owner->reference, "kind"));
    }
    /* During a rollout, a ReplicaSet has only some of its Deployment's replicas. */
    const cJSON *workload = owner->deployment ? owner->deployment : owner->object;
    const cJSON *parent = owner->multi.workload;
    const char *kind = rk_json_text(parent ? parent : workload, "kind");
    int64_t pods = parent ? owner->multi.pod_count : rk_workload_pod_count(workload);
    if (pods < 1 || pods - new_pod->settings->spares > RK_MAX_WORKERS) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "the %s runs %" PRId64 " pods; set " RK_ANNOTATION_PREFIX
                       "workers to a number from 1 to %d",
                       kind, pods, RK_MAX_WORKERS);
    }
    return rk_workers_among(new_pod->settings, kind, pods, workers, error);
}

/* Each revision of a workload is a job of its own: new code must not continue the old one's run. */
static const char *revision_of(const cJSON *pod, const owner_chain *owner) {
    if (owner->multi.workload) {
        return owner->multi.revision;
    }
    if (owner->deployment) {
        return rk_workload_revision(owner->object);
    }
    return rk_is_kind(owner->reference, &RK_STATEFUL_SET)
               ? rk_label_of(pod, RK_STATEFUL_SET_REVISION)
               : "";
}

/* One template makes all of a CronJob's runs, and all of a LeaderWorkerSet's groups. The first
 * group keeps checkpoint-dir itself, which is where a lone group has always saved. */
static void put_checkpoint_folder(cJSON *spec, const owner_chain *owner) {
    char folder[32];
    if (owner->multi.group > 0) {
        snprintf(folder, sizeof folder, "group-%" PRId64, owner->multi.group);
        rk_json_put_text(spec, "checkpointFolder", folder);
    } else if (rk_json_is(rk_controller_of(owner->object), "kind", "CronJob")) {
        rk_json_put_text(spec, "checkpointFolder", rk_json_text(owner->reference, "name"));
    }
}

static reknit_status propose(const rk_new_pod *new_pod, const owner_chain *owner, const char *name,
                             cJSON **ring, rk_error *error) {
    int64_t workers = 0;
    RK_TRY(count_workers(new_pod, owner, &workers, error));
    cJSON *spec = rk_json_new_object();
    rk_json_put_integer(spec, "workers", workers);
    if (new_pod->settings->min_workers) {
        rk_json_put_integer(spec, "minWorkers", new_pod->settings->min_workers);
    }
    rk_json_put_text(spec, "image", new_pod->image);

    const cJSON *reference = owner->reference;
    const char *revision = revision_of(new_pod->pod, owner);
    if (new_pod->settings->job[0]) {
        rk_json_put_text(spec, "job", new_pod->settings->job);
    } else {
        put_checkpoint_folder(spec, owner);
        if (revision[0]) {
            rk_json_put_text(spec, "revision", revision);
        }
        if (owner->multi.workload) {
            reference = owner->multi.workload;
        } else if (owner->deployment) {
            reference = rk_controller_of(owner->object);
        }
    }
    *ring = rk_proposal_new(name, spec, reference);
    cJSON_Delete(spec);
    return REKNIT_OK;
}

static rk_name name_ring(const owner_chain *owner, const char *revision) {
    const cJSON *workload = owner->reference;
    const char *name = rk_json_text(workload, "name");
    if (owner->multi.workload) {
        workload = owner->multi.workload;
        name = owner->multi.name;
    } else if (owner->deployment) {
        name = rk_json_text(owner->deployment, "metadata.name");
    }
    char seed[128];
    snprintf(seed, sizeof seed, "%s%s", rk_json_text(workload, "uid"), revision);
    return rk_name_of(name, seed);
}

/* Release 0.1.0 stored a StatefulSet's Ring with no revision. It serves the current one while it
 * runs. */
static reknit_status find_ring_without_revision(const rk_api *api, const owner_chain *owner,
                                                const char *revision, cJSON **ring,
                                                rk_error *error) {
    if (owner->multi.workload || !revision[0] ||
        !rk_json_is(owner->object, "status.currentRevision", revision)) {
        return REKNIT_OK;
    }
    RK_TRY(rk_api_get(api, &RK_RING, name_ring(owner, "").text, ring, error));
    if (!rk_ring_marked(*ring, true)) {
        cJSON_Delete(*ring);
        *ring = NULL;
    }
    return REKNIT_OK;
}

static reknit_status assign_by_owner(const rk_api *api, const rk_new_pod *new_pod,
                                     const owner_chain *owner, cJSON **ring, rk_error *error) {
    const char *revision = revision_of(new_pod->pod, owner);
    rk_name name = name_ring(owner, revision);
    RK_TRY(rk_api_get(api, &RK_RING, name.text, ring, error));
    if (!*ring) {
        RK_TRY(find_ring_without_revision(api, owner, revision, ring, error));
    }
    if (rk_is_being_deleted(*ring)) {
        return RK_FAIL(error, REKNIT_INVALID, "the Ring %s is being deleted; try again", name.text);
    }
    return *ring ? REKNIT_OK : propose(new_pod, owner, name.text, ring, error);
}

/* Whether a new pod may join: the Ring has not ended, and neither have all of its owners. */
static reknit_status is_open(const rk_api *api, const cJSON *ring, bool *open, rk_error *error) {
    *open = false;
    if (rk_ring_ended(ring) || rk_is_being_deleted(ring)) {
        return REKNIT_OK;
    }
    const cJSON *references = rk_json_get(ring, "metadata.ownerReferences");
    /* The Ring of bare pods has no owner until the controller has added them. */
    *open = cJSON_GetArraySize(references) == 0;
    for (const cJSON *reference = cJSON_GetArrayItem(references, 0); reference && !*open;
         reference = reference->next) {
        cJSON *owner = NULL;
        RK_TRY(rk_owner_get(api, reference, &owner, error));
        *open = owner ? !rk_has_ended(owner) : !rk_owner_is_known(reference);
        cJSON_Delete(owner);
    }
    return REKNIT_OK;
}

static bool has_ring(const cJSON *rings, const char *name) {
    const cJSON *ring = NULL;
    cJSON_ArrayForEach(ring, rings) {
        if (rk_json_is(ring, "metadata.name", name)) {
            return true;
        }
    }
    return false;
}

/* A name stays taken while a pod has it, since the next Ring of that name has the same Secret's
 * name. */
static rk_name first_free_name(const char *job, const cJSON *rings, const cJSON *pods) {
    for (unsigned generation = 0;; generation++) {
        char seed[16];
        snprintf(seed, sizeof seed, "%u", generation);
        rk_name name = rk_name_of(job, seed);
        bool taken = has_ring(rings, name.text);
        for (const cJSON *pod = pods->child; pod && !taken; pod = pod->next) {
            taken = strcmp(rk_label_of(pod, RK_RING_LABEL), name.text) == 0;
        }
        if (!taken) {
            return name;
        }
    }
}

/* An owner stays with its Ring even after the end, so that its late pods learn the outcome. */
static const cJSON *find_owned(const cJSON *rings, const cJSON *reference) {
    const cJSON *ring = NULL;
    cJSON_ArrayForEach(ring, rings) {
        if (reference && rk_owners_include(rk_json_get(ring, "metadata.ownerReferences"),
                                           rk_json_text(reference, "uid"))) {
            break;
        }
    }
    return ring;
}

/* Leaves `*found` as it is, unless it is NULL. */
static reknit_status find_open(const rk_api *api, const cJSON *rings, const cJSON **found,
                               rk_error *error) {
    for (const cJSON *ring = rings->child; ring && !*found; ring = ring->next) {
        bool open = false;
        RK_TRY(is_open(api, ring, &open, error));
        *found = open ? ring : NULL;
    }
    return REKNIT_OK;
}

/* Adds the Rings that stored pods wait for, and that the controller has not made yet. */
static void add_proposals(cJSON *rings, const cJSON *pods) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pods) {
        cJSON *proposal =
            has_ring(rings, rk_label_of(pod, RK_RING_LABEL)) ? NULL : rk_proposal_read(pod);
        if (proposal) {
            rk_json_put(rings, NULL, proposal);
        }
    }
}

static reknit_status join(const rk_settings *settings, const cJSON *found, cJSON **ring,
                          rk_error *error) {
    int64_t workers = rk_json_integer(found, "spec.workers", 0);
    if (settings->workers && settings->workers != workers) {
        return RK_FAIL(
            error, REKNIT_INVALID,
            RK_ANNOTATION_PREFIX
            "workers=\"%" PRIu32 "\": the job %s has %" PRId64
            " workers in the Ring %s; use that number, or another " RK_ANNOTATION_PREFIX "job",
            settings->workers, settings->job, workers, rk_json_text(found, "metadata.name"));
    }
    if (settings->min_workers && settings->min_workers != rk_ring_min_workers(found)) {
        return RK_FAIL(error, REKNIT_INVALID,
                       RK_ANNOTATION_PREFIX
                       "min-workers=\"%" PRIu32 "\": the job %s began with %" PRIu32
                       "; use that number, or another " RK_ANNOTATION_PREFIX "job",
                       settings->min_workers, settings->job, rk_ring_min_workers(found));
    }
    *ring = rk_json_copy(found);
    return REKNIT_OK;
}

static reknit_status assign_by_job(const rk_api *api, const rk_new_pod *new_pod,
                                   const owner_chain *owner, cJSON **ring, rk_error *error) {
    const char *job = new_pod->settings->job;
    const rk_name label = rk_name_of(job, "");
    cJSON *rings = NULL;
    cJSON *pods = NULL;
    RK_TRY(rk_api_list(api, &RK_RING, RK_JOB_LABEL, label.text, &rings, error));
    const cJSON *found = find_owned(rings, owner->reference);
    reknit_status status = find_open(api, rings, &found, error);
    if (status == REKNIT_OK && !found) {
        status = rk_api_list(api, &RK_POD, RK_JOB_LABEL, label.text, &pods, error);
    }
    if (status == REKNIT_OK && !found) {
        add_proposals(rings, pods);
        status = find_open(api, rings, &found, error);
    }
    if (status == REKNIT_OK) {
        status = found
                     ? join(new_pod->settings, found, ring, error)
                     : propose(new_pod, owner, first_free_name(job, rings, pods).text, ring, error);
    }
    cJSON_Delete(pods);
    cJSON_Delete(rings);
    return status;
}

reknit_status rk_assign_ring(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring, int64_t *index,
                             rk_error *error) {
    const rk_api api = {kube, new_pod->namespace_name};
    owner_chain owner = {0};
    *ring = NULL;
    reknit_status status = read_owners(&api, new_pod, &owner, error);
    if (status == REKNIT_OK) {
        status = new_pod->settings->job[0] ? assign_by_job(&api, new_pod, &owner, ring, error)
                                           : assign_by_owner(&api, new_pod, &owner, ring, error);
    }
    if (status != REKNIT_OK) {
        cJSON_Delete(*ring);
        *ring = NULL;
    }
    *index = owner.multi.workload ? owner.multi.index : RK_OWN_INDEX;
    cJSON_Delete(owner.multi.workload);
    cJSON_Delete(owner.object);
    cJSON_Delete(owner.deployment);
    return status;
}
