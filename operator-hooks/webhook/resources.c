#include "webhook/resources.h"

#include <inttypes.h>

#include "common/edit.h"
#include "config/values.h"

#define NO_AMOUNT UINT64_MAX

enum {
    /* Where the sidecar must have a CPU limit. It moves data on one thread, and others help. */
    GUARANTEED_MILLICORES = 1000,
    BURSTABLE_MILLICORES = 2000,
};

/* Kubernetes respells quantities, so their texts cannot be compared. */
static uint64_t cpu_of(const cJSON *list) {
    uint64_t amount = 0;
    rk_error ignored;
    return rk_parse_cpu(rk_json_text(list, "cpu"), &amount, &ignored) == REKNIT_OK ? amount
                                                                                   : NO_AMOUNT;
}

static uint64_t memory_of(const cJSON *list) {
    uint64_t amount = 0;
    rk_error ignored;
    return rk_parse_size(rk_json_text(list, "memory"), &amount, &ignored) == REKNIT_OK ? amount
                                                                                       : NO_AMOUNT;
}

static void put_cpu(cJSON *list, uint64_t millicores) {
    if (cpu_of(list) != millicores) {
        rk_json_put_format(list, "cpu", "%" PRIu64 "m", millicores);
    }
}

static void put_memory(cJSON *list, uint64_t bytes) {
    if (memory_of(list) != bytes) {
        rk_json_put_text(list, "memory", rk_size_quantity(bytes).text);
    }
}

static bool has_cpu_limit(const cJSON *container) {
    return rk_json_get(container, "resources.limits.cpu") != NULL;
}

/* The API server has filled in missing requests from the limits. */
static bool is_guaranteed(const cJSON *container) {
    const cJSON *requests = rk_json_get(container, "resources.requests");
    const cJSON *limits = rk_json_get(container, "resources.limits");
    return has_cpu_limit(container) && rk_json_member(limits, "memory") &&
           cpu_of(requests) == cpu_of(limits) && memory_of(requests) == memory_of(limits);
}

static bool all_others(const cJSON *pod, bool (*holds)(const cJSON *container)) {
    for (const char *const *list = RK_TEXTS("spec.initContainers", "spec.containers"); *list;
         list++) {
        const cJSON *containers = rk_json_get(pod, *list);
        const cJSON *container = NULL;
        cJSON_ArrayForEach(container, containers) {
            if (!rk_json_is(container, "name", RK_SIDECAR_NAME) && !holds(container)) {
                return false;
            }
        }
    }
    return true;
}

void rk_resources_set(cJSON *sidecar, const cJSON *pod, const rk_settings *settings) {
    cJSON *resources = rk_edit_object(sidecar, "resources");
    cJSON *requests = rk_edit_object(resources, "requests");
    cJSON *limits = rk_edit_object(resources, "limits");
    put_memory(limits, settings->memory_bytes);
    put_memory(requests, RK_MIN(memory_of(requests), settings->memory_bytes));

    uint64_t request = settings->cpu_millicores;
    uint64_t limit = cpu_of(limits);
    if (limit == NO_AMOUNT && all_others(pod, has_cpu_limit)) {
        /* A LimitRange that admits the trainer's limit admits this one. */
        uint64_t most = cpu_of(rk_json_get(rk_pod_trainer(pod, settings), "resources.limits"));
        bool chosen = rk_annotation(pod, "cpu") || rk_json_member(requests, "cpu");
        if (!all_others(pod, is_guaranteed)) {
            limit = RK_MIN(most, BURSTABLE_MILLICORES);
        } else {
            request = chosen ? request : RK_MAX(request, RK_MIN(most, GUARANTEED_MILLICORES));
            limit = request;
        }
    }
    put_cpu(requests, request);
    if (limit != NO_AMOUNT) {
        put_cpu(limits, RK_MAX(limit, request));
    }
}

void rk_resources_add_to_pod(cJSON *spec, const cJSON *sidecar) {
    const cJSON *resources = rk_json_member(sidecar, "resources");
    for (const char *const *key = RK_TEXTS("requests", "limits"); *key; key++) {
        cJSON *total = cJSON_GetObjectItemCaseSensitive(rk_json_member(spec, "resources"), *key);
        const cJSON *own = rk_json_member(resources, *key);
        if (memory_of(total) != NO_AMOUNT) {
            put_memory(total, memory_of(total) + memory_of(own));
        }
        /* The request, also for the limit, so that a Guaranteed pod stays so. */
        if (cpu_of(total) != NO_AMOUNT) {
            put_cpu(total, cpu_of(total) + cpu_of(rk_json_member(resources, "requests")));
        }
    }
}
