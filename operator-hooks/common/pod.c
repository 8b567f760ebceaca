#include "common/pod.h"

#include "common/edit.h"

#define DEFAULT_CONTAINER "kubectl.kubernetes.io/default-container"

const char *rk_annotation(const cJSON *object, const char *name) {
    char key[64];
    snprintf(key, sizeof key, RK_ANNOTATION_PREFIX "%s", name);
    return cJSON_GetStringValue(rk_json_member(rk_json_get(object, "metadata.annotations"), key));
}

/* Containers that other webhooks put first. */
static bool is_known_proxy(const cJSON *container) {
    const char *const *name = RK_TEXTS("istio-proxy", "linkerd-proxy", "gke-gcsfuse-sidecar");
    while (*name && !rk_json_is(container, "name", *name)) {
        name++;
    }
    return *name != NULL;
}

cJSON *rk_pod_trainer(const cJSON *pod, const rk_settings *settings) {
    const cJSON *containers = rk_json_get(pod, "spec.containers");
    if (!cJSON_IsArray(containers)) {
        return NULL; /* injection would replace it, and free the trainer that it holds */
    }
    cJSON *likeliest = NULL;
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
        bool is_default = rk_json_is(container, "name", rk_annotation_of(pod, DEFAULT_CONTAINER));
        if (!likeliest ||
            (!is_known_proxy(container) && (is_default || is_known_proxy(likeliest)))) {
            likeliest = container;
        }
    }
    return settings->container[0] ? NULL : likeliest;
}
