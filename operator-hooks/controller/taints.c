#include "controller/taints.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* Only those that announce a node's end: no advisory, no hint, and no cordon. */
static const char *const TERMINATING_KEYS[] = {
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
    "cloud.google.com/impending-node-termination",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    NULL,
};

struct rk_taints {
    const char *const *keys;
    const char *const *extra_keys;
    pthread_mutex_t lock;
    cJSON *nodes; /* for each node's name, a reference to one of the keys */
};

static rk_taints *new_taints(const char *const *keys, const char *const *extra_keys) {
    rk_taints *taints = rk_allocate(1, sizeof *taints);
    *taints = (rk_taints){keys, extra_keys, PTHREAD_MUTEX_INITIALIZER, rk_json_new_object()};
    return taints;
}

rk_taints *rk_taints_new_terminating(const char *const *extra_keys) {
    return new_taints(TERMINATING_KEYS, extra_keys);
}

rk_taints *rk_taints_new_unreachable(void) {
    static const char *const keys[] = {"node.kubernetes.io/unreachable", NULL};
    static const char *const none[] = {NULL};
    return new_taints(keys, none);
}

void rk_taints_free(rk_taints *taints) {
    cJSON_Delete(taints->nodes);
    free(taints);
}

static const char *first_present(const char *const *keys, const cJSON *node) {
    const cJSON *present = rk_json_get(node, "spec.taints");
    for (; *keys; keys++) {
        const cJSON *taint = NULL;
        cJSON_ArrayForEach(taint, present) {
            if (rk_json_is(taint, "key", *keys)) {
                return *keys;
            }
        }
    }
    return "";
}

const char *rk_taints_match(const rk_taints *taints, const cJSON *node) {
    const char *key = first_present(taints->keys, node);
    return key[0] ? key : first_present(taints->extra_keys, node);
}

const char *rk_taints_lookup(rk_taints *taints, const char *node) {
    pthread_mutex_lock(&taints->lock);
    const char *key = cJSON_GetStringValue(rk_json_member(taints->nodes, node));
    pthread_mutex_unlock(&taints->lock);
    return key ? key : "";
}

bool rk_taints_record(rk_taints *taints, const char *node, const char *key) {
    pthread_mutex_lock(&taints->lock);
    const char *before = cJSON_GetStringValue(rk_json_member(taints->nodes, node));
    cJSON_DeleteItemFromObjectCaseSensitive(taints->nodes, node);
    if (key[0]) {
        rk_json_put(taints->nodes, node, cJSON_CreateStringReference(key));
    }
    pthread_mutex_unlock(&taints->lock);
    return strcmp(before ? before : "", key) != 0;
}

cJSON *rk_taints_nodes(rk_taints *taints) {
    pthread_mutex_lock(&taints->lock);
    cJSON *nodes = rk_json_copy(taints->nodes);
    pthread_mutex_unlock(&taints->lock);
    return nodes;
}
