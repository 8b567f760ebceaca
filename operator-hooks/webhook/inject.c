#include "webhook/inject.h"

#include <inttypes.h>
#include <string.h>

#include "base/notice.h"
#include "common/edit.h"
#include "common/owners.h"
#include "common/proposal.h"
#include "webhook/resources.h"
#include "webhook/storage.h"

#define PROGRAM "/usr/local/bin/reknit"
#define WRAPPER RK_SHARED_DIR "/reknit-exec"
#define SHM_VOLUME "reknit-shm"
#define ACCOUNT_DIR "/etc/reknit/account"
#define CREDENTIALS_DIR "/etc/reknit/credentials"
#define EVICTABLE_VOLUMES "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
#define ISTIO_EXCLUDE "traffic.sidecar.istio.io/exclude"
#define CONTROL_PORT "7470"
#define DATA_PORT "7471"

enum {
    IMAGE_USER = 65532,
    READABLE_BY_ALL = 0444, /* the sidecar may run under any UID, and only it has the mount */
    STARTUP_SECONDS = 300,
    READINESS_SECONDS = 5,
    DEFAULT_GRACE_SECONDS = 30,
};

/* Of the array under `key`. A container may list a variable twice, and then the last one counts. */
static void remove_named(cJSON *parent, const char *key, const char *name, const cJSON *but) {
    cJSON *array = rk_edit_array(parent, key);
    for (cJSON *element = array->child, *next = NULL; element; element = next) {
        next = element->next;
        if (element != but && rk_json_is(element, "name", name)) {
            cJSON_Delete(cJSON_DetachItemViaPointer(array, element));
        }
    }
}

static void set_variable(cJSON *container, const char *name, const char *value) {
    cJSON *variable = rk_edit_named(container, "env", name);
    remove_named(container, "env", name, variable);
    cJSON_DeleteItemFromObjectCaseSensitive(variable, "valueFrom");
    rk_json_put_text(variable, "value", value);
}

static void set_number(cJSON *container, const char *name, int64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, number);
    set_variable(container, name, text);
}

static void set_variable_from(cJSON *container, const char *name, const char *field) {
    cJSON *variable = rk_edit_named(container, "env", name);
    cJSON_DeleteItemFromObjectCaseSensitive(variable, "value");
    rk_json_put_text(rk_edit_object(rk_edit_object(variable, "valueFrom"), "fieldRef"), "fieldPath",
                     field);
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

static cJSON *add_secret_volume(cJSON *spec, const char *name, const char *secret_name) {
    cJSON *volume = rk_edit_named(spec, "volumes", name);
    cJSON *secret = rk_edit_object(volume, "secret");
    rk_json_put_text(secret, "secretName", secret_name);
    rk_json_put_integer(secret, "defaultMode", READABLE_BY_ALL);
    return secret;
}

static void add_volumes(cJSON *spec, const cJSON *ring) {
    rk_edit_object(rk_edit_named(spec, "volumes", RK_SHARED_VOLUME), "emptyDir");
    add_secret_volume(spec, RK_CREDENTIALS_VOLUME, rk_json_text(ring, "spec.secretName"));

    /* With its files named, the pod waits until Kubernetes has filled the Secret in. */
    cJSON *items = rk_json_put_array(
        add_secret_volume(spec, RK_ACCOUNT_VOLUME, rk_ring_token_name(ring).text), "items");
    for (const char *const *file = RK_TEXTS("token", "ca.crt", "namespace"); *file; file++) {
        cJSON *item = rk_json_put_object(items, NULL);
        rk_json_put_text(item, "key", *file);
        rk_json_put_text(item, "path", *file);
    }
}

/* A container's own /dev/shm has 64 MiB, and NCCL takes 33 MiB for each communicator of each
 * process. */
static void add_shared_memory(cJSON *spec, cJSON *trainer) {
    bool present = rk_json_true(spec, "hostIPC");
    const cJSON *mounts = rk_json_member(trainer, "volumeMounts");
    const cJSON *entry = NULL;
    cJSON_ArrayForEach(entry, mounts) {
        for (const char *const *path = RK_TEXTS("/dev", "/dev/", "/dev/shm", "/dev/shm/"); *path;
             path++) {
            present = present || rk_json_is(entry, "mountPath", *path);
        }
    }
    if (!present && rk_trainer_may_have_gpus(trainer)) {
        rk_json_put_text(rk_edit_object(rk_edit_named(spec, "volumes", SHM_VOLUME), "emptyDir"),
                         "medium", "Memory");
        mount(trainer, SHM_VOLUME, "/dev/shm");
    }
}

/* The loss of one node should not take every copy of the state. Whoever has placed the pods keeps
 * their way. */
static void spread_over_nodes(cJSON *spec, const char *ring) {
    if (cJSON_GetArraySize(rk_json_member(spec, "topologySpreadConstraints")) > 0 ||
        rk_json_get(spec, "affinity.podAffinity") ||
        rk_json_get(spec, "affinity.podAntiAffinity")) {
        return;
    }
    cJSON *constraint = rk_json_put_object(rk_edit_array(spec, "topologySpreadConstraints"), NULL);
    rk_json_put_integer(constraint, "maxSkew", 1);
    rk_json_put_text(constraint, "topologyKey", "kubernetes.io/hostname");
    rk_json_put_text(constraint, "whenUnsatisfiable", "ScheduleAnyway");
    rk_json_put_text(
        rk_json_put_object(rk_json_put_object(constraint, "labelSelector"), "matchLabels"),
        RK_RING_LABEL, ring);
}

/* Of an annotation that is a list with commas. */
static void add_to_list(cJSON *metadata, const char *key, const char *item) {
    cJSON *annotations = rk_edit_object(metadata, "annotations");
    const char *present = cJSON_GetStringValue(rk_json_member(annotations, key));
    if (!present || !present[0]) {
        rk_json_put_text(annotations, key, item);
        return;
    }
    for (const char *next = present; *(next += strspn(next, ", ")); next += strcspn(next, ", ")) {
        if (strcspn(next, ", ") == strlen(item) && strncmp(next, item, strlen(item)) == 0) {
            return;
        }
    }
    rk_json_put_format(annotations, key, "%s,%s", present, item);
}

/* Sidecars dial bare pod addresses, which Istio's strict mutual TLS refuses. Whoever has turned
 * encryption off may be relying on the mesh. */
static void bypass_istio(cJSON *metadata, const rk_settings *settings) {
    for (const char *const *key =
             RK_TEXTS(ISTIO_EXCLUDE "InboundPorts", ISTIO_EXCLUDE "OutboundPorts");
         *key; key++) {
        add_to_list(metadata, *key, CONTROL_PORT);
        if (settings->encryption != RK_ENCRYPT_NEVER) {
            add_to_list(metadata, *key, DATA_PORT);
        }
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
    /* The kubelet then puts the end of a failed trainer's log in the pod's status, for the
     * controller. */
    rk_json_put_text(trainer, "terminationMessagePolicy", "FallbackToLogsOnError");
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
        rk_json_put_text(sidecar, "image", rk_json_text(injection->ring, "spec.image"));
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
static int choose_http_port(const cJSON *sidecar, const cJSON *spec, int wanted) {
    if (wanted != 0) {
        return wanted;
    }
    bool usable =
        !rk_json_true(spec, "hostNetwork") &&
        !declares_port(rk_json_member(spec, "containers"), sidecar, RK_USUAL_HTTP_PORT) &&
        !declares_port(rk_json_member(spec, "initContainers"), sidecar, RK_USUAL_HTTP_PORT);
    return usable ? RK_USUAL_HTTP_PORT : RK_PORT_OFF;
}

static void set_command(cJSON *sidecar, const cJSON *spec, const rk_injection *injection) {
    cJSON *command = rk_put_texts(sidecar, "command", RK_TEXTS(PROGRAM, "sidecar", "--install"));
    append_word(command, "--dir=" RK_SHARED_DIR);
    append_word(command, "--credentials=" CREDENTIALS_DIR);
    append_word(command, "--account=" ACCOUNT_DIR);
    rk_json_put_format(command, NULL, "--ring=%s", rk_json_text(injection->ring, "metadata.name"));
    /* Fixed ports suit a NetworkPolicy, but pods on the host's network would compete for them. */
    if (!rk_json_true(spec, "hostNetwork")) {
        append_word(command, "--control-port=" CONTROL_PORT);
        append_word(command, "--data-port=" DATA_PORT);
    }
    rk_settings settings = *injection->settings;
    int port = choose_http_port(sidecar, spec, settings.http_port);
    if (port > 0) {
        rk_json_put_integer(rk_edit_named(sidecar, "ports", "reknit-metrics"), "containerPort",
                            port);
    }
    settings.http_port = port == RK_USUAL_HTTP_PORT ? 0 : port;
    rk_settings_to_flags(&settings, append_word, command);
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

static void default_bool(cJSON *object, const char *key, bool value) {
    if (!rk_json_member(object, key)) {
        rk_json_put_bool(object, key, value);
    }
}

/* What PodSecurity `restricted` asks for. The UID is left to the pod or the image, unless it is 0.
 */
static void confine(cJSON *sidecar, const cJSON *spec, const cJSON *trainer) {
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
    /* `restricted` asks the trainer for a profile too, while OpenShift's `anyuid` refuses any. */
    if (!rk_json_member(context, "seccompProfile") &&
        rk_json_get(trainer, "securityContext.seccompProfile") &&
        !rk_json_get(spec, "securityContext.seccompProfile")) {
        rk_json_put_text(rk_json_put_object(context, "seccompProfile"), "type", "RuntimeDefault");
    }
}

/* Returns NULL if the user has declared one. */
static cJSON *add_probe(cJSON *sidecar, const char *kind, const char *const *command,
                        int period_seconds) {
    if (rk_json_member(sidecar, kind)) {
        return NULL;
    }
    cJSON *probe = rk_json_put_object(sidecar, kind);
    rk_put_texts(rk_json_put_object(probe, "exec"), "command", command);
    rk_json_put_integer(probe, "periodSeconds", period_seconds);
    rk_json_put_integer(probe, "timeoutSeconds", 5);
    return probe;
}

static void add_probes(cJSON *sidecar) {
    /* Holds the trainer back until its wrapper and library are in place. */
    cJSON *startup = add_probe(sidecar, "startupProbe", RK_TEXTS(PROGRAM, "ready"), 1);
    if (startup) {
        rk_json_put_integer(startup, "failureThreshold", STARTUP_SECONDS);
    }
    /* Holds the next eviction back until this pod has taken over from the last one. */
    add_probe(sidecar, "readinessProbe", RK_TEXTS(PROGRAM, "ready", "--caught-up"),
              READINESS_SECONDS);
}

bool rk_is_injected(const cJSON *pod) {
    return rk_find_named(rk_json_get(pod, "spec.volumes"), RK_CREDENTIALS_VOLUME) != NULL;
}

void rk_inject(cJSON *pod, const rk_injection *injection) {
    bool first_call = !rk_is_injected(pod);
    rk_proposal_attach(pod, injection->ring);
    cJSON *metadata = rk_edit_object(pod, "metadata");
    cJSON *spec = rk_edit_object(pod, "spec");
    add_volumes(spec, injection->ring);
    /* Or else the emptyDir would keep cluster-autoscaler from ever removing the pod's node. */
    add_to_list(metadata, EVICTABLE_VOLUMES, RK_SHARED_VOLUME);
    bypass_istio(metadata, injection->settings);
    spread_over_nodes(spec, rk_json_text(injection->ring, "metadata.name"));
    cJSON *trainer = rk_pod_trainer(pod, injection->settings);
    connect_trainer(trainer, injection->settings);
    add_shared_memory(spec, trainer);
    /* The controller's RANK counts pods, and a pod may come to hold another slot than its own. */
    if (rk_is_kind(rk_controller_of(pod), &RK_PYTORCH_JOB)) {
        remove_named(trainer, "env", "RANK", NULL);
    }

    cJSON *sidecar = place_sidecar(spec);
    rk_json_put_text(sidecar, "restartPolicy", "Always");
    set_image(sidecar, injection);
    set_command(sidecar, spec, injection);
    set_identity(sidecar, metadata, injection->index);
    share_directory(sidecar);
    rk_json_put_bool(mount(sidecar, RK_CREDENTIALS_VOLUME, CREDENTIALS_DIR), "readOnly", true);
    rk_json_put_bool(mount(sidecar, RK_ACCOUNT_VOLUME, ACCOUNT_DIR), "readOnly", true);
    rk_resources_set(sidecar, pod, injection->settings);
    if (first_call) {
        rk_resources_add_to_pod(spec, sidecar);
    }
    rk_storage_share(sidecar, pod, injection->settings);
    confine(sidecar, spec, trainer);
    add_probes(sidecar);
    pass_on_notices(sidecar, trainer, spec);
}

static bool runs_wrapper(const cJSON *command) {
    const char *program = cJSON_GetStringValue(cJSON_GetArrayItem(command, 0));
    return program && strcmp(program, WRAPPER) == 0;
}

static void disconnect_trainer(cJSON *container) {
    if (runs_wrapper(rk_json_member(container, "command"))) {
        cJSON *command = rk_edit_array(container, "command");
        cJSON_DeleteItemFromArray(command, 0);
        cJSON_DeleteItemFromArray(command, 0); /* the "--" */
    }
    if (runs_wrapper(rk_json_get(container, "lifecycle.preStop.exec.command"))) {
        cJSON_DeleteItemFromObjectCaseSensitive(rk_edit_object(container, "lifecycle"), "preStop");
    }
    for (const char *const *name = RK_TEXTS("REKNIT_DIR", "REKNIT_LIBRARY", "REKNIT_NOTICE_MS",
                                            RK_PROCESSES_VARIABLE, "WORLD_SIZE");
         *name; name++) {
        remove_named(container, "env", *name, NULL);
    }
    remove_named(container, "volumeMounts", RK_SHARED_VOLUME, NULL);
}

void rk_uninject(cJSON *pod) {
    rk_proposal_detach(pod);
    cJSON *spec = rk_edit_object(pod, "spec");
    cJSON *annotations = rk_edit_object(rk_edit_object(pod, "metadata"), "annotations");
    cJSON_DeleteItemFromObjectCaseSensitive(annotations, RK_ANNOTATION_PREFIX "enabled");
    cJSON *containers = rk_edit_array(spec, "containers");
    cJSON *container = NULL;
    cJSON_ArrayForEach(container, containers) {
        if (rk_find_named(rk_json_member(container, "volumeMounts"), RK_SHARED_VOLUME)) {
            disconnect_trainer(container);
        }
    }
    remove_named(spec, "initContainers", RK_SIDECAR_NAME, NULL);
    remove_named(spec, "volumes", RK_CREDENTIALS_VOLUME, NULL);
    remove_named(spec, "volumes", RK_ACCOUNT_VOLUME, NULL);
}
