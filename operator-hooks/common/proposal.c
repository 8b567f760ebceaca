#include "common/proposal.h"

#include <inttypes.h>
#include <string.h>

#include "common/edit.h"
#include "common/owners.h"

/* Not under reknit.dev/, where every key is a setting. */
#define PROPOSAL "ring.reknit.dev/proposal"

static void copy_spec(cJSON *to, const cJSON *from) {
    for (const char *const *key =
             RK_TEXTS("workers", "minWorkers", "image", "job", "revision", "checkpointFolder");
         *key; key++) {
        if (rk_json_member(from, *key)) {
            rk_json_put(to, *key, rk_json_copy(rk_json_member(from, *key)));
        }
    }
}

static void put_job_label(cJSON *metadata, const cJSON *spec) {
    const char *job = rk_json_text(spec, "job");
    if (job[0]) {
        rk_json_put_text(rk_edit_object(metadata, "labels"), RK_JOB_LABEL,
                         rk_name_of(job, "").text);
    }
}

cJSON *rk_proposal_new(const char *name, const cJSON *spec, const cJSON *owner) {
    cJSON *ring = rk_new_object(&RK_RING, name);
    rk_ring_mark(ring, false);
    cJSON *metadata = rk_edit_object(ring, "metadata");
    put_job_label(metadata, spec);
    cJSON *owners = rk_json_put_array(metadata, "ownerReferences");
    if (owner) {
        rk_owners_add(owners, owner);
    }
    cJSON *own_spec = rk_json_put_object(ring, "spec");
    copy_spec(own_spec, spec);

    rk_buffer seed = {0};
    rk_put_format(&seed, "%" PRId64 " %" PRIu32 " %s", rk_json_integer(spec, "workers", 0),
                  rk_ring_min_workers(ring), rk_json_text(spec, "image"));
    rk_json_put_text(own_spec, "secretName", rk_name_of(name, rk_buffer_text(&seed)).text);
    rk_buffer_free(&seed);

    /* Its name can come back, so the garbage collector must remove its Secret before it. */
    if (rk_ring_owns_dependents(ring)) {
        rk_put_texts(metadata, "finalizers", RK_TEXTS("foregroundDeletion"));
    }
    return ring;
}

void rk_proposal_attach(cJSON *pod, const cJSON *ring) {
    cJSON *metadata = rk_edit_object(pod, "metadata");
    rk_json_put_text(rk_edit_object(metadata, "labels"), RK_RING_LABEL,
                     rk_json_text(ring, "metadata.name"));
    put_job_label(metadata, rk_json_member(ring, "spec"));

    cJSON *proposal = rk_json_new_object();
    copy_spec(proposal, rk_json_member(ring, "spec"));
    const cJSON *owner = cJSON_GetArrayItem(rk_json_get(ring, "metadata.ownerReferences"), 0);
    if (owner && !rk_is_kind(owner, &RK_POD)) {
        rk_json_put(proposal, "owner", rk_json_copy(owner));
    }
    rk_buffer text = {0};
    rk_json_print(&text, proposal);
    rk_json_put_text(rk_edit_object(metadata, "annotations"), PROPOSAL, rk_buffer_text(&text));
    rk_buffer_free(&text);
    cJSON_Delete(proposal);
}

void rk_proposal_detach(cJSON *pod) {
    cJSON *metadata = rk_edit_object(pod, "metadata");
    cJSON_DeleteItemFromObjectCaseSensitive(rk_edit_object(metadata, "labels"), RK_RING_LABEL);
    cJSON_DeleteItemFromObjectCaseSensitive(rk_edit_object(metadata, "labels"), RK_JOB_LABEL);
    cJSON_DeleteItemFromObjectCaseSensitive(rk_edit_object(metadata, "annotations"), PROPOSAL);
}

cJSON *rk_proposal_read(const cJSON *pod) {
    if (!rk_json_is(pod, "status.phase", "Pending") || rk_is_being_deleted(pod)) {
        return NULL;
    }
    const char *text = rk_annotation_of(pod, PROPOSAL);
    cJSON *proposal = rk_json_parse(text, strlen(text));
    cJSON *ring = NULL;
    if (rk_json_integer(proposal, "workers", 0) > 0) {
        ring = rk_proposal_new(rk_label_of(pod, RK_RING_LABEL), proposal,
                               rk_json_member(proposal, "owner"));
    }
    cJSON_Delete(proposal);
    return ring;
}
