#include "webhook/inject.h"

#include <inttypes.h>
#include <string.h>

#include "base/notice.h"
#include "common/edit.h"
#include "common/owners.h"
#include "common/ring.h"
#include "config/values.h"
#include "webhook/storage.h"

#define PROGRAM "/usr/local/bin/reknit"
#define WRAPPER RK_SHARED_DIR "/reknit-exec"
#define ACCOUNT_VOLUME "reknit-account"
#define ACCOUNT_DIR "/etc/reknit/account"
#define CREDENTIALS_DIR "/etc/reknit/credentials"
#define EVICTABLE_VOLUMES "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

enum {
    IMAGE_USER = 65532,
    USUAL_HTTP_PORT = 7472,
    READABLE_BY_ALL = 0444, /* the sidecar may run under any UID, and only it has the mount */
    TOKEN_SECONDS = 3600,
    STARTUP_SECONDS = 300,
    DEFAULT_GRACE_SECONDS = 30,
};

/* A container may list a name twice, and then the last one counts. */
static void drop_variables(cJSON *container, const char *name, const cJSON *but) {
    cJSON *variables = rk_edit_array(container, "env");
    for (cJSON *variable = variables->child, *next = NULL; variable; variable = next) {
        next = variable->next;
        if (variable != but && rk_json_is(variable, "name", name)) {
            cJSON_Delete(cJSON_DetachItemViaPointer(variables, variable));
        }
    }
}

static void set_variable(cJSON *container, const char *name, const char *value) {
    cJSON *variable = rk_edit_named(container, "env", name);
    drop_variables(container, name, variable);
    cJSON_DeleteItemFromObjectCaseSensitive(variable, "valueFrom");
    rk_json_put_text(variable, "value", value);
}

static void set_number(cJSON *container, const char *name, int64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, number);
    set_variable(container, name, text);
}

static void set_field_ref(cJSON *parent, const char *field) {
    rk_json_put_text(rk_edit_object(parent, "fieldRef"), "fieldPath", field);
}

static void set_variable_from(cJSON *container, const char *name, const char *field) {
    cJSON *variable = rk_edit_named(container, "env", name);
    cJSON_DeleteItemFromObjectCaseSensitive(variable, "value");
    set_field_ref(rk_edit_object(variable, "valueFrom"), field);
}

static cJSON *mount(cJSON *container, const char *volume, const char *path) {
    cJSON *entry = rk_edit_named(container, "volumeMounts", volume);
    rk_json_put_text(entry, "mountPath", path);
    return entry;
}

static void share_directory(cJSON *container) {
    mount(container, RK_SHARED_VOLUME, RK_SHARED_DIR);
    set_variable(container, "REKNIT_DIR", RK_SHARED_DIR);
}

/* The pod's own token may be switched off, so the sidecar brings one that the trainer cannot see.
 */
static void project_account(cJSON *projected) {
    rk_json_put_integer(projected, "defaultMode", READABLE_BY_ALL);
    cJSON *sources = rk_json_put_array(projected, "sources");

    cJSON *token = rk_json_put_object(rk_json_put_object(sources, NULL), "serviceAccountToken");
    rk_json_put_text(token, "path", "token");
    rk_json_put_integer(token, "expirationSeconds", TOKEN_SECONDS);

    cJSON *authority = rk_json_put_object(rk_json_put_object(sources, NULL), "configMap");
    rk_json_put_text(authority, "name", "kube-root-ca.crt");

    cJSON *downward = rk_json_put_object(rk_json_put_object(sources, NULL), "downwardAPI");
    cJSON *item = rk_json_put_object(rk_json_put_array(downward, "items"), NULL);
    rk_json_put_text(item, "path", "namespace");
    set_field_ref(item, "metadata.namespace");
}

static void add_volumes(cJSON *spec, const char *secret_name) {
    cJSON *shared = rk_edit_named(spec, "volumes", RK_SHARED_VOLUME);
    rk_edit_object(shared, "emptyDir");

    cJSON *secret = rk_edit_object(rk_edit_named(spec, "volumes", RK_CREDENTIALS_VOLUME), "secret");
    rk_json_put_text(secret, "secretName", secret_name);
    rk_json_put_integer(secret, "defaultMode", READABLE_BY_ALL);

    cJSON *account = rk_edit_named(spec, "volumes", ACCOUNT_VOLUME);
    if (!rk_json_member(account, "projected")) {
        project_account(rk_json_put_object(account, "projected"));
    }
}

/* Or else the emptyDir would keep cluster-autoscaler from ever removing the pod's node. */
static void mark_evictable(cJSON *metadata) {
    cJSON *annotations = rk_edit_object(metadata, "annotations");
    const char *present = cJSON_GetStringValue(rk_json_member(annotations, EVICTABLE_VOLUMES));
    if (!present || !present[0]) {
        rk_json_put_text(annotations, EVICTABLE_VOLUMES, RK_SHARED_VOLUME);
    } else if (!strstr(present, RK_SHARED_VOLUME)) {
        rk_json_put_format(annotations, EVICTABLE_VOLUMES, "%s," RK_SHARED_VOLUME, present);
    }
}

static void wrap_command(cJSON *trainer) {
    const cJSON *command = rk_json_member(trainer, "command");
    const char *program = cJSON_GetStringValue(cJSON_GetArrayItem(command, 0));
    if (!program) {
        return;
    }
    /* Not only the first word: another webhook may have wrapped the wrapper. */
    const cJSON *word = NULL;
    cJSON_ArrayForEach(word, command) {
        if (cJSON_IsString(word) && strcmp(word->valuestring, WRAPPER) == 0) {
            return;
        }
    }
    cJSON *original = cJSON_DetachItemFromObjectCaseSensitive(trainer, "command");
    cJSON *wrapped = rk_put_texts(trainer, "command", RK_TEXTS(WRAPPER, "--"));
    cJSON_ArrayForEach(word, original) {
        rk_json_put(wrapped, NULL, rk_json_copy(word));
    }
    cJSON_Delete(original);
}

static void connect_trainer(cJSON *trainer, const rk_settings *settings) {
    share_directory(trainer);
    set_variable(trainer, "REKNIT_LIBRARY", RK_SHARED_DIR "/libreknit.so");
    set_number(trainer, "WORLD_SIZE", (int64_t)settings->workers * RK_MAX(settings->processes, 1));
    if (settings->processes > 1) {
        set_number(trainer, RK_PROCESSES_VARIABLE, settings->processes);
    }
    if (settings->exec) {
        wrap_command(trainer);
    }
}

/* An exec hook, which no other pod can trigger. Returns false if the container has another. */
static bool add_stop_hook(cJSON *container, const char *program, const char *period) {
    const cJSON *present = rk_json_get(container, "lifecycle.preStop");
    const char *first =
        cJSON_GetStringValue(cJSON_GetArrayItem(rk_json_get(present, "exec.command"), 0));
    if (!cJSON_IsObject(present)) {
        cJSON *hook = rk_json_put_object(rk_edit_object(container, "lifecycle"), "preStop");
        rk_put_texts(rk_json_put_object(hook, "exec"), "command",
                     RK_TEXTS(program, "--notice", period));
    }
    return !cJSON_IsObject(present) || (first && strcmp(first, program) == 0);
}

static void pass_on_notices(cJSON *sidecar, cJSON *trainer, const cJSON *spec) {
    int64_t grace = rk_json_integer(spec, "terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS);
    char period[24];
    snprintf(period, sizeof period, "%" PRId64, rk_notice_period_ms(grace));
    set_variable(trainer, "REKNIT_NOTICE_MS", period);
    /* The kubelet runs a sidecar's hook at once too, though that holds nothing back. */
    if (!add_stop_hook(trainer, WRAPPER, period)) {
        add_stop_hook(sidecar, PROGRAM "-exec", period);
    }
}

/* Last among the init containers, so that a service mesh's proxy is up before it. */
static cJSON *place_sidecar(cJSON *spec) {
    cJSON *containers = rk_edit_array(spec, "containers");
    cJSON *early = rk_edit_array(spec, "initContainers");
    cJSON *declared = rk_find_named(containers, RK_SIDECAR_NAME);
    if (declared && !rk_find_named(early, RK_SIDECAR_NAME)) {
        rk_json_put(early, NULL, cJSON_DetachItemViaPointer(containers, declared));
    }
    return rk_edit_named(spec, "initContainers", RK_SIDECAR_NAME);
}

/* Kubernetes wants an image even in a template, so "auto" stands for none. */
static void set_image(cJSON *sidecar, const rk_injection *injection) {
    if (rk_json_is(sidecar, "image", "") || rk_json_is(sidecar, "image", "auto")) {
        rk_json_put_text(sidecar, "image", injection->image);
        rk_json_put_text(sidecar, "imagePullPolicy", injection->image_pull_policy);
    }
}

/* The kubelet would expand $(NAME), and reads $$ as $. */
static void append_word(void *command, const char *word) {
    rk_buffer escaped = {0};
    for (; *word; word++) {
        rk_put_bytes(&escaped, *word == '$' ? "$$" : word, *word == '$' ? 2 : 1);
    }
    rk_json_put_text(command, NULL, rk_buffer_text(&escaped));
    rk_buffer_free(&escaped);
}

static void set_command(cJSON *sidecar, const cJSON *spec, const rk_injection *injection) {
    cJSON *command = rk_put_texts(sidecar, "command", RK_TEXTS(PROGRAM, "sidecar", "--install"));
    append_word(command, "--dir=" RK_SHARED_DIR);
    append_word(command, "--credentials=" CREDENTIALS_DIR);
    append_word(command, "--account=" ACCOUNT_DIR);
    rk_json_put_format(command, NULL, "--ring=%s", injection->ring);
    /* Fixed ports suit a NetworkPolicy, but pods on the host's network would compete for them. */
    if (!rk_json_true(spec, "hostNetwork")) {
        append_word(command, "--control-port=7470");
        append_word(command, "--data-port=7471");
    }
    rk_settings_to_flags(injection->settings, append_word, command);
}

static bool declares_port(const cJSON *containers, const cJSON *but, int port) {
    const cJSON *container = NULL;
    cJSON_ArrayForEach(container, containers) {
        const cJSON *entry = NULL;
        cJSON_ArrayForEach(entry, rk_json_member(container, "ports")) {
            if (container != but && rk_json_integer(entry, "containerPort", 0) == port) {
                return true;
            }
        }
    }
    return false;
}

/* On the host's network a declared port would keep other pods off the node, and loopback, where
 * the status page is, belongs to all of them. So there it must be asked for. */
static void set_http_port(cJSON *sidecar, const cJSON *spec, int port) {
    if (port == 0 && !rk_json_true(spec, "hostNetwork") &&
        !declares_port(rk_json_member(spec, "containers"), sidecar, USUAL_HTTP_PORT) &&
        !declares_port(rk_json_member(spec, "initContainers"), sidecar, USUAL_HTTP_PORT)) {
        port = USUAL_HTTP_PORT;
    }
    if (port > 0) {
        rk_json_put_integer(rk_edit_named(sidecar, "ports", "reknit-metrics"), "containerPort",
                            port);
    }
    if (port > 0 || port == RK_PORT_ANY) {
        set_number(sidecar, RK_HTTP_PORT_VARIABLE, RK_MAX(port, 0));
    }
}

static void set_identity(cJSON *sidecar, const cJSON *metadata, int64_t index) {
    set_variable_from(sidecar, "REKNIT_POD_NAME", "metadata.name");
    set_variable_from(sidecar, "REKNIT_POD_UID", "metadata.uid");
    set_variable_from(sidecar, "REKNIT_POD_IP", "status.podIP");
    set_variable_from(sidecar, "REKNIT_NODE_NAME", "spec.nodeName");
    if (index >= 0) {
        set_number(sidecar, "REKNIT_POD_INDEX", index);
    }
    if (index != RK_OWN_INDEX) {
        return;
    }
    if (rk_json_member(rk_json_member(metadata, "annotations"), RK_JOB_INDEX)) {
        set_variable_from(sidecar, "REKNIT_POD_INDEX", "metadata.annotations['" RK_JOB_INDEX "']");
    } else if (rk_json_member(rk_json_member(metadata, "labels"), RK_STATEFUL_SET_INDEX)) {
        set_variable_from(sidecar, "REKNIT_POD_INDEX",
                          "metadata.labels['" RK_STATEFUL_SET_INDEX "']");
    }
}

typedef reknit_status quantity_parser(const char *text, uint64_t *amount, rk_error *error);

/* UINT64_MAX if there is none. Kubernetes respells quantities, so their texts cannot be compared.
 */
static uint64_t amount_of(const cJSON *list, const char *name, quantity_parser *parse) {
    uint64_t amount = 0;
    rk_error ignored;
    return parse(rk_json_text(list, name), &amount, &ignored) == REKNIT_OK ? amount : UINT64_MAX;
}

static void set_resources(cJSON *sidecar, const rk_settings *settings) {
    cJSON *resources = rk_edit_object(sidecar, "resources");
    cJSON *requests = rk_edit_object(resources, "requests");
    cJSON *limits = rk_edit_object(resources, "limits");
    rk_short_text memory = rk_size_quantity(settings->memory_bytes);
    if (amount_of(limits, "memory", rk_parse_size) != settings->memory_bytes) {
        rk_json_put_text(limits, "memory", memory.text);
    }
    if (amount_of(requests, "memory", rk_parse_size) > settings->memory_bytes) {
        rk_json_put_text(requests, "memory", memory.text);
    }
    if (amount_of(requests, "cpu", rk_parse_cpu) != settings->cpu_millicores) {
        rk_json_put_format(requests, "cpu", "%" PRIu64 "m", settings->cpu_millicores);
    }
    if (amount_of(limits, "cpu", rk_parse_cpu) < settings->cpu_millicores) {
        rk_json_put_format(limits, "cpu", "%" PRIu64 "m", settings->cpu_millicores);
    }
}

static void default_bool(cJSON *object, const char *key, bool value) {
    if (!rk_json_member(object, key)) {
        rk_json_put_bool(object, key, value);
    }
}

/* What PodSecurity `restricted` asks for. The UID is left to the pod or the image, unless it is 0.
 */
static void confine(cJSON *sidecar, const cJSON *spec) {
    cJSON *context = rk_edit_object(sidecar, "securityContext");
    if (!rk_json_member(context, "runAsUser") &&
        rk_json_integer(spec, "securityContext.runAsUser", -1) == 0) {
        rk_json_put_integer(context, "runAsUser", IMAGE_USER);
    }
    default_bool(context, "runAsNonRoot", rk_json_integer(context, "runAsUser", -1) != 0);
    default_bool(context, "allowPrivilegeEscalation", rk_json_true(context, "privileged"));
    default_bool(context, "readOnlyRootFilesystem", true);
    if (!rk_json_get(context, "capabilities.drop")) {
        rk_put_texts(rk_edit_object(context, "capabilities"), "drop", RK_TEXTS("ALL"));
    }
    if (!rk_json_member(context, "seccompProfile") &&
        !rk_json_get(spec, "securityContext.seccompProfile")) {
        rk_json_put_text(rk_json_put_object(context, "seccompProfile"), "type", "RuntimeDefault");
    }
}

/* Holds the trainer back until its wrapper and library are in place. */
static void add_startup_probe(cJSON *sidecar) {
    if (rk_json_member(sidecar, "startupProbe")) {
        return;
    }
    cJSON *probe = rk_json_put_object(sidecar, "startupProbe");
    rk_put_texts(rk_json_put_object(probe, "exec"), "command", RK_TEXTS(PROGRAM, "ready"));
    rk_json_put_integer(probe, "periodSeconds", 1);
    rk_json_put_integer(probe, "timeoutSeconds", 5);
    rk_json_put_integer(probe, "failureThreshold", STARTUP_SECONDS);
}

void rk_inject(cJSON *pod, const rk_injection *injection) {
    cJSON *metadata = rk_edit_object(pod, "metadata");
    cJSON *spec = rk_edit_object(pod, "spec");
    rk_json_put_text(rk_edit_object(metadata, "labels"), RK_RING_LABEL, injection->ring);
    add_volumes(spec, injection->secret);
    mark_evictable(metadata);
    cJSON *trainer = rk_pod_trainer(pod, injection->settings);
    connect_trainer(trainer, injection->settings);
    /* The controller's RANK counts pods, and a pod may come to hold another slot than its own. */
    if (rk_is_kind(rk_controller_of(pod), &RK_PYTORCH_JOB)) {
        drop_variables(trainer, "RANK", NULL);
    }

    cJSON *sidecar = place_sidecar(spec);
    rk_json_put_text(sidecar, "restartPolicy", "Always");
    set_image(sidecar, injection);
    set_command(sidecar, spec, injection);
    set_identity(sidecar, metadata, injection->index);
    share_directory(sidecar);
    rk_json_put_bool(mount(sidecar, RK_CREDENTIALS_VOLUME, CREDENTIALS_DIR), "readOnly", true);
    rk_json_put_bool(mount(sidecar, ACCOUNT_VOLUME, ACCOUNT_DIR), "readOnly", true);
    set_resources(sidecar, injection->settings);
    rk_storage_share(sidecar, pod, injection->settings);
    confine(sidecar, spec);
    add_startup_probe(sidecar);
    pass_on_notices(sidecar, trainer, spec);
    set_http_port(sidecar, spec, injection->settings->http_port);
}
