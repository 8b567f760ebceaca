#include "controller/terminating_nodes.h"

#include <string.h>

/* An object with a member for each node. */
static cJSON *nodes_of(const cJSON *pods) {
    cJSON *nodes = rk_json_new_object();
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pods) {
        const char *node = rk_json_text(pod, "spec.nodeName");
        if (node[0]) {
            rk_json_put_bool(nodes, node, true);
        }
    }
    return nodes;
}

typedef struct {
    const rk_api *api;
    rk_taints *taints;
    const cJSON *published;
    cJSON *changes; /* a merge patch of `published` */
    bool behind;
} review;

/* The node itself settles any difference, so an operator that lags cannot undo another's work. */
static reknit_status review_node(review *self, const char *name, rk_error *error) {
    const cJSON *entry = rk_json_member(self->published, name);
    const char *published = cJSON_IsString(entry) ? entry->valuestring : "";
    const char *cached = rk_taints_lookup(self->taints, name);
    if (strcmp(published, cached) == 0) {
        return REKNIT_OK;
    }
    cJSON *node = NULL;
    RK_TRY(rk_api_get(&(rk_api){.kube = self->api->kube}, &RK_NODE, name, &node, error));
    const char *key = rk_taints_match(self->taints, node);
    cJSON_Delete(node);
    self->behind = self->behind || strcmp(key, cached) != 0;
    if (strcmp(key, published) != 0) {
        rk_json_put(self->changes, name, key[0] ? cJSON_CreateString(key) : cJSON_CreateNull());
    }
    return REKNIT_OK;
}

static reknit_status review_nodes(review *self, const cJSON *nodes, rk_error *error) {
    const cJSON *node = NULL;
    cJSON_ArrayForEach(node, self->published) {
        if (!rk_json_member(nodes, node->string)) {
            rk_json_put(self->changes, node->string, cJSON_CreateNull());
        }
    }
    cJSON_ArrayForEach(node, nodes) {
        RK_TRY(review_node(self, node->string, error));
    }
    return REKNIT_OK;
}

reknit_status rk_publish_terminating_nodes(const rk_api *api, rk_taints *taints, const cJSON *ring,
                                           const cJSON *pods, bool *again, rk_error *error) {
    cJSON *patch = rk_json_new_object();
    review self = {.api = api,
                   .taints = taints,
                   .published = rk_json_get(ring, "spec.doomedNodes"),
                   .changes = rk_json_put_object(rk_json_put_object(patch, "spec"), "doomedNodes")};
    cJSON *nodes = nodes_of(pods);
    reknit_status status = review_nodes(&self, nodes, error);
    cJSON_Delete(nodes);
    *again = *again || self.behind;
    if (status == REKNIT_OK && self.changes->child) {
        return rk_api_patch(api, &RK_RING, ring, patch, error);
    }
    cJSON_Delete(patch);
    return status;
}
