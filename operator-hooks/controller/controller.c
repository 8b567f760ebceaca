#include "controller/controller.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "common/edit.h"
#include "common/metrics.h"
#include "controller/reconcile.h"
#include "controller/workqueue.h"
#include "kube/watch.h"

enum {
    RECHECK_MS = 1000,
    FIRST_RETRY_MS = 100,
    MAX_DOUBLINGS = 8,
};

typedef struct {
    rk_workqueue *queue;
    rk_taints *taints;
    rk_kube *kube;
    rk_kube *callback_kube; /* for the callbacks of a watch */
    pthread_t thread;
} worker;

static void enqueue_ring(void *context, const cJSON *ring) {
    const worker *self = context;
    rk_workqueue_add(self->queue, rk_json_text(ring, "metadata.namespace"),
                     rk_json_text(ring, "metadata.name"));
}

static void rings_listed(void *context, const cJSON *rings) {
    rk_metrics_note_rings(rings);
    const cJSON *ring = NULL;
    cJSON_ArrayForEach(ring, rings) {
        enqueue_ring(context, ring);
    }
}

/* Most changes are a job's progress, which asks nothing of the operator. */
static void ring_changed(void *context, rk_kube_change change, const cJSON *ring) {
    rk_metrics_note_ring(change, ring);
    if (change == RK_KUBE_ADDED || rk_ring_failed(ring) ||
        !rk_json_get(ring, "metadata.ownerReferences")) {
        enqueue_ring(context, ring);
    }
}

static void pod_changed(void *context, rk_kube_change change, const cJSON *pod) {
    const worker *self = context;
    if (change != RK_KUBE_MODIFIED) {
        const cJSON *ring = rk_json_member(rk_json_get(pod, "metadata.labels"), RK_RING_LABEL);
        rk_workqueue_add(self->queue, rk_json_text(pod, "metadata.namespace"),
                         cJSON_GetStringValue(ring));
    }
}

static void pods_listed(void *context, const cJSON *pods) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pods) {
        pod_changed(context, RK_KUBE_ADDED, pod);
    }
}

static void watch_failed(void *context, const rk_error *error) {
    (void)context;
    rk_metrics_note_watch_failure();
    rk_log(RK_WARN, "watch_failed", NULL, "%s", error->text);
}

static bool keep_going(void *context) {
    const worker *self = context;
    return rk_workqueue_is_open(self->queue);
}

static void watch(worker *self, const rk_kind *kind, rk_kube_query query, rk_kube_watcher watcher) {
    rk_buffer path = rk_api_path(&(rk_api){0}, kind, NULL);
    query.path = rk_buffer_text(&path);
    watcher.failed = watch_failed;
    watcher.keep_going = keep_going;
    watcher.context = self;
    rk_kube_watch(self->kube, &query, &watcher);
    rk_buffer_free(&path);
}

static void *watch_rings(void *context) {
    watch(context, &RK_RING, (rk_kube_query){0},
          (rk_kube_watcher){.listed = rings_listed, .changed = ring_changed});
    return NULL;
}

/* Enqueues a Ring as each pod enters or leaves the selection. */
static void *watch_pods_where(worker *self, const char *fields) {
    watch(self, &RK_POD,
          (rk_kube_query){.labels = RK_RING_LABEL, .fields = fields, .metadata_only = true},
          (rk_kube_watcher){.listed = pods_listed, .changed = pod_changed});
    return NULL;
}

static void *watch_pods(void *context) {
    return watch_pods_where(context, NULL);
}

/* A pod's new node may be terminating already. */
static void *watch_placements(void *context) {
    return watch_pods_where(context, "spec.nodeName!=");
}

static void *watch_running(void *context) {
    return watch_pods_where(context, "status.phase=Running");
}

static void enqueue_rings_on(worker *self, const char *node) {
    rk_buffer path = rk_api_path(&(rk_api){0}, &RK_POD, NULL);
    rk_buffer fields = {0};
    rk_put_format(&fields, "spec.nodeName=%s", node);
    const rk_kube_query query = {.path = rk_buffer_text(&path),
                                 .labels = RK_RING_LABEL,
                                 .fields = rk_buffer_text(&fields),
                                 .metadata_only = true};
    cJSON *pods = NULL;
    rk_error error;
    while (keep_going(self) &&
           rk_kube_list(self->callback_kube, &query, &pods, &error) != REKNIT_OK) {
        watch_failed(self, &error);
        rk_sleep_ms(RECHECK_MS);
    }
    pods_listed(self, pods);
    cJSON_Delete(pods);
    rk_buffer_free(&fields);
    rk_buffer_free(&path);
}

static void record_node(worker *self, const char *node, const char *key) {
    if (rk_taints_record(self->taints, node, key)) {
        rk_log(RK_INFO, key[0] ? "node_doomed" : "node_cleared",
               RK_FIELDS(RK_TEXT("node", node), RK_TEXT("taint", key)), "%s",
               key[0] ? "a taint announces the node's end" : "the taint or the node is gone");
        enqueue_rings_on(self, node);
    }
}

static void node_changed(void *context, rk_kube_change change, const cJSON *node) {
    worker *self = context;
    record_node(self, rk_json_text(node, "metadata.name"),
                change == RK_KUBE_DELETED ? "" : rk_taints_match(self->taints, node));
}

static void nodes_listed(void *context, const cJSON *nodes) {
    worker *self = context;
    cJSON *vanished = rk_taints_nodes(self->taints);
    const cJSON *node = NULL;
    cJSON_ArrayForEach(node, nodes) {
        cJSON_DeleteItemFromObjectCaseSensitive(vanished, rk_json_text(node, "metadata.name"));
        node_changed(self, RK_KUBE_ADDED, node);
    }
    cJSON_ArrayForEach(node, vanished) {
        record_node(self, node->string, "");
    }
    cJSON_Delete(vanished);
}

static void *watch_nodes(void *context) {
    watch(context, &RK_NODE, (rk_kube_query){.keep = RK_TEXTS("metadata.name", "spec.taints")},
          (rk_kube_watcher){.listed = nodes_listed, .changed = node_changed});
    return NULL;
}

static void perform(const worker *self, rk_task task) {
    const rk_api api = {self->kube, task.namespace_name.text};
    bool again = false;
    rk_error error;
    int64_t began_us = rk_now_us();
    reknit_status status = rk_reconcile(&api, self->taints, task.ring.text,
                                        rk_now_ms() - task.added_ms, &again, &error);
    rk_metrics_note_reconcile(status, rk_now_us() - began_us);
    if (status == REKNIT_OK) {
        task.failures = 0;
        if (again) {
            rk_workqueue_retry(self->queue, task, RECHECK_MS);
        }
        return;
    }
    if (status != REKNIT_MISMATCH) {
        rk_log(RK_WARN, "reconcile_failed",
               RK_FIELDS(RK_TEXT("namespace", api.namespace_name), RK_TEXT("ring", task.ring.text)),
               "%s", error.text);
    }
    int64_t delay_ms = (int64_t)FIRST_RETRY_MS << RK_MIN(task.failures, MAX_DOUBLINGS);
    task.failures++;
    rk_workqueue_retry(self->queue, task, delay_ms);
}

static void *work(void *context) {
    const worker *self = context;
    rk_task task;
    while (rk_workqueue_take(self->queue, &task)) {
        perform(self, task);
    }
    return NULL;
}

static void *(*const THREADS[])(void *) = {watch_rings,   watch_pods,  watch_placements,
                                           watch_running, watch_nodes, work};

struct rk_controller {
    rk_workqueue *queue;
    rk_taints *taints;
    worker workers[RK_COUNT(THREADS)];
    size_t started;
};

static reknit_status start_worker(rk_controller *controller, const char *account, rk_error *error) {
    worker *next = &controller->workers[controller->started];
    next->queue = controller->queue;
    next->taints = controller->taints;
    RK_TRY(rk_kube_open(account, &next->kube, error));
    RK_TRY(rk_kube_open(account, &next->callback_kube, error));
    if (pthread_create(&next->thread, NULL, THREADS[controller->started], next) != 0) {
        return RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
    }
    controller->started++;
    return REKNIT_OK;
}

reknit_status rk_controller_start(const char *account, const char *const *extra_taints,
                                  rk_controller **controller, rk_error *error) {
    rk_controller *self = rk_allocate(1, sizeof *self);
    self->queue = rk_workqueue_new();
    self->taints = rk_taints_new(extra_taints);
    while (self->started < RK_COUNT(THREADS)) {
        reknit_status status = start_worker(self, account, error);
        if (status != REKNIT_OK) {
            rk_controller_stop(self);
            return status;
        }
    }
    *controller = self;
    return REKNIT_OK;
}

void rk_controller_stop(rk_controller *controller) {
    if (!controller) {
        return;
    }
    rk_workqueue_close(controller->queue);
    for (size_t i = 0; i < controller->started; i++) {
        pthread_join(controller->workers[i].thread, NULL);
    }
    for (size_t i = 0; i < RK_COUNT(THREADS); i++) {
        rk_kube_close(controller->workers[i].kube);
        rk_kube_close(controller->workers[i].callback_kube);
    }
    rk_taints_free(controller->taints);
    rk_workqueue_free(controller->queue);
    free(controller);
}
