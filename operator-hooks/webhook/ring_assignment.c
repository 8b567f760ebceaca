#include "webhook/ring_assignment.h"

#include <inttypes.h>

#include "base/signature.h"
#include "common/edit.h"
#include "common/owners.h"
#include "common/ring.h"
#include "webhook/multi_template.h"

enum {
    MAX_ATTEMPTS = 4
};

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

reknit_status rk_check_pod_count(const rk_settings *settings, const char *kind, int64_t pod_count,
                                 rk_error *error) {
    if (settings->min_workers > pod_count) {
        return RK_FAIL(error, REKNIT_INVALID,
                       RK_ANNOTATION_PREFIX "min-workers=\"%" PRIu32 "\": the %s runs only %" PRId64
                                            " pods; use at most that, or set " RK_ANNOTATION_PREFIX
                                            "workers to the job's full size",
                       settings->min_workers, kind, pod_count);
    }
    rk_settings sized = *settings;
    sized.workers = (uint32_t)RK_MIN(pod_count, RK_MAX_WORKERS);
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
    *workers = parent ? owner->multi.pod_count : rk_workload_pod_count(workload);
    if (*workers < 1 || *workers > RK_MAX_WORKERS) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "the %s runs %" PRId64 " pods; set " RK_ANNOTATION_PREFIX
                       "workers to a number from 1 to %d",
                       kind, *workers, RK_MAX_WORKERS);
    }
    return rk_check_pod_count(new_pod->settings, kind, *workers, error);
}

static reknit_status create(const rk_api *api, const rk_new_pod *new_pod, const owner_chain *owner,
                            const char *name, cJSON **ring, rk_error *error) {
    int64_t workers = 0;
    RK_TRY(count_workers(new_pod, owner, &workers, error));
    *ring = rk_new_object(&RK_RING, name);
    rk_ring_mark(*ring, false);
    cJSON *metadata = rk_edit_object(*ring, "metadata");
    cJSON *owners = rk_json_put_array(metadata, "ownerReferences");
    cJSON *spec = rk_json_put_object(*ring, "spec");
    rk_json_put_integer(spec, "workers", workers);
    if (new_pod->settings->min_workers) {
        rk_json_put_integer(spec, "minWorkers", new_pod->settings->min_workers);
    }
    rk_json_put_text(spec, "image", new_pod->image);

    const char *job = new_pod->settings->job;
    if (job[0]) {
        rk_json_put_text(spec, "job", job);
        rk_json_put_text(rk_json_put_object(metadata, "labels"), RK_JOB_LABEL,
                         rk_name_of(job, "").text);
    }
    /* The name of a joined job's Ring can come back, but its credentials must not. */
    rk_json_put_text(spec, "secretName", job[0] ? rk_name_of(job, new_pod->nonce).text : name);

    if (owner->multi.workload && !job[0]) {
        if (owner->multi.revision[0]) {
            rk_json_put_text(spec, "revision", owner->multi.revision);
        }
        rk_owners_add(owners, owner->multi.workload);
    } else if (owner->deployment && !job[0]) {
        rk_json_put_text(spec, "revision", rk_workload_revision(owner->object));
        rk_owners_add_object(owners, &RK_DEPLOYMENT, owner->deployment);
    } else if (owner->reference) {
        rk_owners_add(owners, owner->reference);
    }
    return new_pod->dry_run ? REKNIT_OK : rk_api_create(api, &RK_RING, *ring, error);
}

/* Each revision of a Deployment is a job of its own: new code must not continue the old's run. */
static rk_name name_ring(const owner_chain *owner) {
    const cJSON *workload = owner->reference;
    const char *name = rk_json_text(workload, "name");
    const char *revision = "";
    if (owner->multi.workload) {
        workload = owner->multi.workload;
        name = owner->multi.name;
        revision = owner->multi.revision;
    } else if (owner->deployment) {
        name = rk_json_text(owner->deployment, "metadata.name");
        revision = rk_workload_revision(owner->object);
    }
    char seed[128];
    snprintf(seed, sizeof seed, "%s%s", rk_json_text(workload, "uid"), revision);
    return rk_name_of(name, seed);
}

static reknit_status assign_by_owner(const rk_api *api, const rk_new_pod *new_pod,
                                     const owner_chain *owner, cJSON **ring, rk_error *error) {
    rk_name name = name_ring(owner);
    RK_TRY(rk_api_get(api, &RK_RING, name.text, ring, error));
    return *ring ? REKNIT_OK : create(api, new_pod, owner, name.text, ring, error);
}

typedef enum {
    ABANDONED, /* all its owners are gone, and the garbage collector is on its way */
    OVER,
    OPEN
} ring_state;

static reknit_status read_state(const rk_api *api, const cJSON *ring, ring_state *state,
                                rk_error *error) {
    const cJSON *references = rk_json_get(ring, "metadata.ownerReferences");
    ring_state at_best = rk_ring_ended(ring) || rk_is_being_deleted(ring) ? OVER : OPEN;
    /* The Ring of bare pods has no owner until the first of them is stored. */
    *state = cJSON_GetArraySize(references) == 0 || rk_is_being_deleted(ring) ? at_best : ABANDONED;
    const cJSON *reference = NULL;
    cJSON_ArrayForEach(reference, references) {
        if (*state == at_best) {
            break;
        }
        cJSON *owner = NULL;
        RK_TRY(rk_owner_get(api, reference, &owner, error));
        if (owner || !rk_owner_is_known(reference)) {
            *state = rk_has_ended(owner) ? OVER : at_best;
        }
        cJSON_Delete(owner);
    }
    return REKNIT_OK;
}

static cJSON *find_ring(const cJSON *rings, const char *name) {
    cJSON *ring = NULL;
    cJSON_ArrayForEach(ring, rings) {
        if (rk_json_is(ring, "metadata.name", name)) {
            break;
        }
    }
    return ring;
}

static rk_name first_free_name(const char *job, const cJSON *rings) {
    for (unsigned generation = 0;; generation++) {
        char seed[16];
        snprintf(seed, sizeof seed, "%u", generation);
        rk_name name = rk_name_of(job, seed);
        if (!find_ring(rings, name.text)) {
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

/* Abandoned Rings are deleted, from `rings` too: the first free name must not depend on whether
 * the garbage collector comes before or after this pod. */
static reknit_status find_open(const rk_api *api, bool dry_run, cJSON *rings, const cJSON **found,
                               rk_error *error) {
    for (cJSON *ring = rings->child, *next = NULL; ring && !*found; ring = next) {
        next = ring->next;
        ring_state state = OVER;
        RK_TRY(read_state(api, ring, &state, error));
        if (state == OPEN) {
            *found = ring;
        } else if (state == ABANDONED) {
            RK_TRY(dry_run ? REKNIT_OK : rk_api_delete(api, &RK_RING, ring, error));
            cJSON_Delete(cJSON_DetachItemViaPointer(rings, ring));
        }
    }
    return REKNIT_OK;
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
    cJSON *rings = NULL;
    RK_TRY(rk_api_list(api, &RK_RING, RK_JOB_LABEL, rk_name_of(job, "").text, &rings, error));
    const cJSON *found = find_owned(rings, owner->reference);
    reknit_status status = find_open(api, new_pod->dry_run, rings, &found, error);
    if (status == REKNIT_OK) {
        status = found ? join(new_pod->settings, found, ring, error)
                       : create(api, new_pod, owner, first_free_name(job, rings).text, ring, error);
    }
    cJSON_Delete(rings);
    return status;
}

reknit_status rk_assign_ring(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring, int64_t *index,
                             rk_error *error) {
    const rk_api api = {kube, new_pod->namespace_name};
    owner_chain owner = {0};
    *ring = NULL;
    reknit_status status = read_owners(&api, new_pod, &owner, error);
    bool again = status == REKNIT_OK;
    for (int attempt = 0; again && attempt < MAX_ATTEMPTS; attempt++) {
        status = new_pod->settings->job[0] ? assign_by_job(&api, new_pod, &owner, ring, error)
                                           : assign_by_owner(&api, new_pod, &owner, ring, error);
        if (status != REKNIT_OK) {
            cJSON_Delete(*ring);
            *ring = NULL;
        }
        again = status == REKNIT_MISMATCH;
    }
    *index = owner.multi.workload ? owner.multi.index : RK_OWN_INDEX;
    cJSON_Delete(owner.multi.workload);
    cJSON_Delete(owner.object);
    cJSON_Delete(owner.deployment);
    return status;
}
