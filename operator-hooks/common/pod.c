#include "common/pod.h"

#include "common/edit.h"

const char *rk_annotation(const cJSON *object, const char *name) {
    char key[64];
    snprintf(key, sizeof key, RK_ANNOTATION_PREFIX "%s", name);
    return cJSON_GetStringValue(rk_json_member(rk_json_get(object, "metadata.annotations"), key));
}

cJSON *rk_pod_trainer(const cJSON *pod, const rk_settings *settings) {
    const cJSON *containers = rk_json_get(pod, "spec.containers");
    if (!cJSON_IsArray(containers)) {
        return NULL; /* injection would replace it, and free the trainer that it holds */
    }
    cJSON *first = NULL;
    cJSON *container = NULL;
    cJSON_ArrayForEach(container, containers) {
        if (!cJSON_IsObject(container) || rk_json_is(container, "name", RK_SIDECAR_NAME)) {
            continue;
        }
        /* Since an earlier call chose the trainer, another webhook may have put its own first. */
        bool chosen = settings->container[0] ? rk_json_is(container, "name", settings->container)
                                             : rk_find_named(rk_json_get(container, "volumeMounts"),
                                                             RK_SHARED_VOLUME) != NULL;
        if (chosen) {
            return container;
        }
        first = first ? first : container;
    }
    return settings->container[0] ? NULL : first;
}
