#include "webhook/template.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "common/edit.h"
#include "config/values.h"
#include "webhook/storage.h"

#define GPU_RESOURCES RK_TEXTS("nvidia.com/gpu", "amd.com/gpu")
#define MIG_PREFIX "nvidia.com/mig-"

static reknit_status read_annotations(const cJSON *pod, rk_settings *settings, rk_error *error) {
    const size_t prefix = strlen(RK_ANNOTATION_PREFIX);
    const cJSON *annotations = rk_json_get(pod, "metadata.annotations");
    const cJSON *entry = NULL;
    cJSON_ArrayForEach(entry, annotations) {
        if (entry->string && strncmp(entry->string, RK_ANNOTATION_PREFIX, prefix) == 0) {
            const char *value = cJSON_IsString(entry) ? entry->valuestring : "";
            RK_TRY(
                rk_settings_set(settings, RK_IN_ANNOTATION, entry->string + prefix, value, error));
        }
    }
    return REKNIT_OK;
}

/* Takes a declared sidecar's `quantity` for the setting `name`, unless an annotation gives that. */
static reknit_status adopt(const cJSON *pod, const char *name, const char *quantity,
                           rk_settings *settings, rk_error *error) {
    if (quantity[0] && !rk_annotation(pod, name) &&
        rk_settings_set(settings, RK_IN_ANNOTATION, name, quantity, error) != REKNIT_OK) {
        rk_error_prefix(error, "the resources of the container " RK_SIDECAR_NAME " stand for");
        return REKNIT_INVALID;
    }
    return REKNIT_OK;
}

static reknit_status read_declared_sidecar(const cJSON *pod, rk_settings *settings,
                                           rk_error *error) {
    const cJSON *early = rk_find_named(rk_json_get(pod, "spec.initContainers"), RK_SIDECAR_NAME);
    const cJSON *late = rk_find_named(rk_json_get(pod, "spec.containers"), RK_SIDECAR_NAME);
    const cJSON *resources = rk_json_get(early ? early : late, "resources");

    const char *memory = rk_json_text(resources, "limits.memory");
    const char *requested = rk_json_text(resources, "requests.memory");
    uint64_t bytes = 0;
    if (!memory[0] && rk_parse_size(requested, &bytes, error) == REKNIT_OK &&
        bytes > settings->memory_bytes) {
        memory = requested;
    }
    const char *cpu = rk_json_text(resources, "requests.cpu");
    RK_TRY(adopt(pod, "memory", memory, settings, error));
    return adopt(pod, "cpu", cpu[0] ? cpu : rk_json_text(resources, "limits.cpu"), settings, error);
}

static reknit_status refuse_trainer(const cJSON *pod, const char *wanted, rk_error *error) {
    char names[RK_ERROR_SIZE / 2] = "";
    const cJSON *containers = rk_json_get(pod, "spec.containers");
    const cJSON *container = NULL;
    cJSON_ArrayForEach(container, containers) {
        if (!rk_json_is(container, "name", RK_SIDECAR_NAME)) {
            rk_text_append(names, sizeof names, "%s%s", names[0] ? ", " : "",
                           rk_json_text(container, "name"));
        }
    }
    if (!names[0]) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "the pod has no trainer: the container name " RK_SIDECAR_NAME
                       " is the sidecar's; give the trainer another");
    }
    return RK_FAIL(error, REKNIT_INVALID,
                   RK_ANNOTATION_PREFIX "container=\"%s\": no such trainer; use one of %s", wanted,
                   names);
}

static reknit_status check_mounts(const cJSON *trainer, rk_error *error) {
    const cJSON *mounts = rk_json_get(trainer, "volumeMounts");
    const cJSON *mount = NULL;
    cJSON_ArrayForEach(mount, mounts) {
        bool in_the_way = rk_json_is(mount, "mountPath", RK_SHARED_DIR) ||
                          rk_json_is(mount, "mountPath", RK_SHARED_DIR "/");
        if (in_the_way && !rk_json_is(mount, "name", RK_SHARED_VOLUME)) {
            return RK_FAIL(error, REKNIT_INVALID,
                           "the container %s mounts the volume %s at " RK_SHARED_DIR
                           ", which Reknit needs; mount it elsewhere",
                           rk_json_text(trainer, "name"), rk_json_text(mount, "name"));
        }
    }
    return REKNIT_OK;
}

/* Leaves 0 for one process, so that the sidecar gets no flag. */
static reknit_status count_processes(const cJSON *trainer, rk_settings *settings, rk_error *error) {
    const cJSON *limits = rk_json_get(trainer, "resources.limits");
    const char *const *resource = GPU_RESOURCES;
    for (; *resource && settings->processes == 0; resource++) {
        const char *gpus = cJSON_GetStringValue(rk_json_member(limits, *resource));
        if (gpus && strcmp(gpus, "0") != 0 &&
            rk_settings_set(settings, RK_IN_ANNOTATION, "processes", gpus, error) != REKNIT_OK) {
            rk_error_prefix(error, "the trainer's %s stands for", *resource);
            return REKNIT_INVALID;
        }
    }
    settings->processes = settings->processes > 1 ? settings->processes : 0;
    return REKNIT_OK;
}

/* With a single process where several are due, the job would wait for ranks that never come. */
static reknit_status check_command(const cJSON *pod, const cJSON *trainer,
                                   const rk_settings *settings, rk_error *error) {
    if (settings->processes <= 1 || !settings->exec ||
        cJSON_GetArraySize(rk_json_member(trainer, "command")) > 0) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_INVALID,
                   "the container %s is to run %" PRIu32 " processes (%s), but has no command to "
                   "start them with; give it one, or set " RK_ANNOTATION_PREFIX "processes to 1",
                   rk_json_text(trainer, "name"), settings->processes,
                   rk_annotation(pod, "processes") ? RK_ANNOTATION_PREFIX "processes"
                                                   : "one for each GPU");
}

reknit_status rk_template_read(const cJSON *pod, rk_settings *settings, rk_error *error) {
    *settings = rk_settings_default();
    RK_TRY(read_annotations(pod, settings, error));
    if (!settings->enabled) {
        return REKNIT_OK;
    }
    const cJSON *trainer = rk_pod_trainer(pod, settings);
    if (!trainer) {
        return refuse_trainer(pod, settings->container, error);
    }
    if (settings->spares && settings->workers) {
        return RK_FAIL(error, REKNIT_INVALID,
                       RK_ANNOTATION_PREFIX
                       "spares and " RK_ANNOTATION_PREFIX
                       "workers exclude each other: with workers, every further pod is a spare");
    }
    RK_TRY(count_processes(trainer, settings, error));
    RK_TRY(check_command(pod, trainer, settings, error));
    RK_TRY(rk_settings_check(settings, RK_IN_ANNOTATION, error));
    RK_TRY(check_mounts(trainer, error));
    RK_TRY(rk_storage_check(pod, settings, error));
    return read_declared_sidecar(pod, settings, error);
}

static int64_t count_mig_devices(const cJSON *trainer) {
    const cJSON *limits = rk_json_get(trainer, "resources.limits");
    int64_t count = 0;
    const cJSON *limit = NULL;
    cJSON_ArrayForEach(limit, limits) {
        uint32_t devices = 0;
        rk_error ignored;
        if (limit->string && strncmp(limit->string, MIG_PREFIX, strlen(MIG_PREFIX)) == 0 &&
            cJSON_IsString(limit) &&
            rk_parse_count(limit->valuestring, 0, UINT16_MAX, &devices, &ignored) == REKNIT_OK) {
            count += devices;
        }
    }
    return count;
}

static bool has_claims(const cJSON *trainer) {
    return cJSON_GetArraySize(rk_json_get(trainer, "resources.claims")) > 0;
}

static bool has_whole_gpus(const cJSON *trainer) {
    const cJSON *limits = rk_json_get(trainer, "resources.limits");
    bool found = false;
    for (const char *const *resource = GPU_RESOURCES; *resource; resource++) {
        const char *gpus = cJSON_GetStringValue(rk_json_member(limits, *resource));
        found = found || (gpus && strcmp(gpus, "0") != 0);
    }
    return found;
}

bool rk_trainer_may_have_gpus(const cJSON *trainer) {
    return has_whole_gpus(trainer) || has_claims(trainer) || count_mig_devices(trainer) > 0;
}

reknit_status rk_template_check_devices(const cJSON *pod, const rk_settings *settings,
                                        rk_error *error) {
    const cJSON *trainer = rk_pod_trainer(pod, settings);
    if (rk_annotation(pod, "processes") || has_whole_gpus(trainer) ||
        (!has_claims(trainer) && count_mig_devices(trainer) <= 1)) {
        return REKNIT_OK;
    }
    return RK_FAIL(
        error, REKNIT_INVALID,
        RK_ANNOTATION_PREFIX "processes is missing, and cannot be read from the %s of the "
                             "container %s; set it to the number of trainer processes in a pod",
        has_claims(trainer) ? "resource claims" : "MIG devices", rk_json_text(trainer, "name"));
}
