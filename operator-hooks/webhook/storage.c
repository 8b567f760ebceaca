#include "webhook/storage.h"

#include <string.h>

#include "base/text.h"
#include "common/edit.h"

#define USE_SHARED "use a volume that all pods can write, such as a ReadWriteMany claim"

/* Moves `*path` to its next part, past slashes and ".", and gives that part's length. */
static size_t next_part(const char **path) {
    for (;; ++*path) {
        *path += strspn(*path, "/");
        size_t length = strcspn(*path, "/");
        if (length != 1 || **path != '.') {
            return length;
        }
    }
}

/* Whether `path` is `folder` or lies below it. */
static bool holds(const char *folder, const char *path) {
    for (size_t length; (length = next_part(&folder)) > 0; folder += length, path += length) {
        if (next_part(&path) != length || strncmp(folder, path, length) != 0) {
            return false;
        }
    }
    return true;
}

static bool climbs(const char *path) {
    for (size_t length; (length = next_part(&path)) > 0; path += length) {
        if (length == 2 && strncmp(path, "..", 2) == 0) {
            return true;
        }
    }
    return false;
}

/* The innermost, or NULL. */
static cJSON *mount_holding(const cJSON *container, const char *path) {
    const cJSON *mounts = rk_json_get(container, "volumeMounts");
    cJSON *found = NULL;
    cJSON *mount = NULL;
    cJSON_ArrayForEach(mount, mounts) {
        const char *place = rk_json_text(mount, "mountPath");
        if (path[0] && place[0] && holds(place, path) &&
            holds(rk_json_text(found, "mountPath"), place)) {
            found = mount;
        }
    }
    return found;
}

static bool is_any_of(const cJSON *volume, const char *const *kinds) {
    while (*kinds && !rk_json_member(volume, *kinds)) {
        kinds++;
    }
    return *kinds != NULL;
}

static bool is_read_only(const cJSON *volume) {
    const cJSON *source = NULL;
    cJSON_ArrayForEach(source, volume) {
        if (rk_json_true(source, "readOnly")) {
            return true;
        }
    }
    return is_any_of(volume, RK_TEXTS("configMap", "secret", "downwardAPI", "projected", "image"));
}

static bool hides_the_sidecar(const char *place) {
    static const char *const needed[] = {"/etc/reknit", "/lib",           "/lib64",
                                         "/usr/lib",    "/usr/local/bin", "/usr/local/lib"};
    bool hides = false;
    for (size_t i = 0; i < RK_COUNT(needed); i++) {
        hides = hides || holds(place, needed[i]);
    }
    return hides;
}

/* NULL if there is none. */
static const char *objection_to(const cJSON *mount, const cJSON *volume) {
    if (rk_json_true(mount, "readOnly") || is_read_only(volume)) {
        return "is read-only; " USE_SHARED;
    }
    if (is_any_of(volume, RK_TEXTS("emptyDir", "ephemeral", "gitRepo"))) {
        return "goes with its pod; " USE_SHARED;
    }
    if (rk_json_text(mount, "subPathExpr")[0]) {
        return "is mounted with subPathExpr, which may differ between pods; use subPath";
    }
    if (hides_the_sidecar(rk_json_text(mount, "mountPath"))) {
        return "would hide the sidecar's own files; mount it elsewhere";
    }
    return NULL;
}

static reknit_status refuse(const rk_settings *settings, rk_error *error) {
    rk_error_prefix(error, RK_ANNOTATION_PREFIX "checkpoint-dir=\"%.200s\"",
                    settings->checkpoint_dir);
    rk_text_mend(error->text);
    return REKNIT_INVALID;
}

reknit_status rk_storage_check(const cJSON *pod, const rk_settings *settings, rk_error *error) {
    if (!settings->checkpoint_dir[0]) {
        return REKNIT_OK;
    }
    const cJSON *trainer = rk_pod_trainer(pod, settings);
    const cJSON *mount = mount_holding(trainer, settings->checkpoint_dir);
    const char *name = rk_json_text(mount, "name");
    const char *objection =
        objection_to(mount, rk_find_named(rk_json_get(pod, "spec.volumes"), name));
    if (climbs(settings->checkpoint_dir)) {
        rk_error_set(error, "use a path without \"..\"");
    } else if (!mount) {
        rk_error_set(error, "the container %s mounts no volume there; " USE_SHARED,
                     rk_json_text(trainer, "name"));
    } else if (objection) {
        rk_error_set(error, "the volume %s %s", name, objection);
    } else {
        return REKNIT_OK;
    }
    return refuse(settings, error);
}

reknit_status rk_storage_check_claims(const cJSON *workload, const rk_settings *settings,
                                      rk_error *error) {
    const cJSON *trainer = rk_pod_trainer(rk_json_get(workload, "spec.template"), settings);
    const cJSON *mount = mount_holding(trainer, settings->checkpoint_dir);
    const cJSON *claims = rk_json_get(workload, "spec.volumeClaimTemplates");
    const cJSON *claim = NULL;
    cJSON_ArrayForEach(claim, claims) {
        const char *name = rk_json_text(claim, "metadata.name");
        if (mount && rk_json_is(mount, "name", name)) {
            rk_error_set(error, "each pod has its own volume %s; " USE_SHARED, name);
            return refuse(settings, error);
        }
    }
    return REKNIT_OK;
}

/* Root too, which the sidecar otherwise shuns: a volume that root writes may admit nobody else. */
static void inherit_id(cJSON *sidecar, const cJSON *pod, const cJSON *trainer, const char *key) {
    int64_t id = rk_json_integer(rk_json_get(pod, "spec.securityContext"), key, -1);
    id = rk_json_integer(rk_json_member(trainer, "securityContext"), key, id);
    cJSON *context = rk_edit_object(sidecar, "securityContext");
    if (id >= 0 && !rk_json_member(context, key)) {
        rk_json_put_integer(context, key, id);
    }
}

void rk_storage_share(cJSON *sidecar, const cJSON *pod, const rk_settings *settings) {
    const cJSON *trainer = rk_pod_trainer(pod, settings);
    const cJSON *mount = mount_holding(trainer, settings->checkpoint_dir);
    if (!mount) {
        return;
    }
    inherit_id(sidecar, pod, trainer, "runAsUser");
    inherit_id(sidecar, pod, trainer, "runAsGroup");
    const char *place = rk_json_text(mount, "mountPath");
    const cJSON *present = mount_holding(sidecar, place);
    if (present && holds(place, rk_json_text(present, "mountPath"))) {
        return;
    }
    cJSON *copy = rk_json_put(rk_edit_array(sidecar, "volumeMounts"), NULL, rk_json_copy(mount));
    /* Only a privileged container may have more. */
    if (rk_json_is(copy, "mountPropagation", "Bidirectional")) {
        rk_json_put_text(copy, "mountPropagation", "HostToContainer");
    }
}
