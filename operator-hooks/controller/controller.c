#include "controller/controller.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "common/edit.h"
#include "common/metrics.h"
#include "common/owners.h"
#include "controller/lost_pods.h"
#include "controller/placements.h"
#include "controller/pod_problems.h"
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
    rk_node_taints taints;
    rk_placements *placements;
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
    if (change != RK_KUBE_MODIFIED || rk_ring_ended(ring) ||
        !rk_json_get(ring, "metadata.ownerReferences")) {
        enqueue_ring(context, ring);
    }
}

static void pod_changed(void *context, rk_kube_change change, const cJSON *pod) {
    const worker *self = context;
    if (change != RK_KUBE_MODIFIED) {
        rk_workqueue_add(self->queue, rk_json_text(pod, "metadata.namespace"),
                         rk_label_of(pod, RK_RING_LABEL));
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

static void log_failure(const rk_api *api, const char *ring, const rk_error *error) {
    rk_log(RK_WARN, "reconcile_failed",
           RK_FIELDS(RK_TEXT("namespace", api->namespace_name), RK_TEXT("ring", ring)), "%s",
           error->text);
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

static void *watch_running(void *context) {
    return watch_pods_where(context, "status.phase=Running");
}

/* The Job controller gathers changes to pods for a second before it acts, and the release should
 * come first. So it does not wait in the queue. */
static void pod_status_changed(void *context, rk_kube_change change, const cJSON *pod) {
    const worker *self = context;
    /* A pod's new node may be terminating already. */
    if (rk_placements_record(self->placements, change, pod)) {
        pod_changed(context, RK_KUBE_ADDED, pod);
    }
    if (change == RK_KUBE_DELETED) {
        return;
    }
    const rk_api api = {self->callback_kube, rk_json_text(pod, "metadata.namespace")};
    rk_error error;
    if (rk_release_if_lost(&api, pod, &error) != REKNIT_OK) {
        log_failure(&api, rk_label_of(pod, RK_RING_LABEL), &error);
    }
    if (rk_pod_is_unschedulable(pod) || rk_pod_is_restarting(pod) || rk_is_being_deleted(pod)) {
        rk_workqueue_wake(self->queue, api.namespace_name, rk_label_of(pod, RK_RING_LABEL));
    }
}

static void pod_statuses_listed(void *context, const cJSON *pods) {
    const worker *self = context;
    rk_placements_replace(self->placements, pods);
    pods_listed(context, pods);
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pods) {
        pod_status_changed(context, RK_KUBE_ADDED, pod);
    }
}

static void *watch_pod_statuses(void *context) {
    const char *const *keep =
        RK_TEXTS("metadata.name", "metadata.namespace", "metadata.uid", "metadata.labels",
                 "metadata.finalizers", "metadata.deletionTimestamp", "spec.nodeName",
                 "status.phase", "status.reason", "status.conditions",
                 "status.initContainerStatuses", "status.containerStatuses");
    watch(context, &RK_POD, (rk_kube_query){.labels = RK_RING_LABEL, .keep = keep},
          (rk_kube_watcher){.listed = pod_statuses_listed, .changed = pod_status_changed});
    return NULL;
}

/* A user's own budget takes the place of a Ring's. */
static void budget_changed(void *context, rk_kube_change change, const cJSON *budget) {
    const worker *self = context;
    if (change != RK_KUBE_MODIFIED) {
        rk_placements_enqueue(self->placements, "metadata.namespace",
                              rk_json_text(budget, "metadata.namespace"), self->queue);
    }
}

/* The listing of pods at the start covers every Ring. */
static void budgets_listed(void *context, const cJSON *budgets) {
    (void)context;
    (void)budgets;
}

static void *watch_budgets(void *context) {
    watch(context, &RK_DISRUPTION_BUDGET,
          (rk_kube_query){.labels = "!" RK_RING_LABEL, .metadata_only = true},
          (rk_kube_watcher){.listed = budgets_listed, .changed = budget_changed});
    return NULL;
}

/* `node` is NULL if it is gone. */
static void record_node(worker *self, const char *name, const cJSON *node) {
    const char *key = rk_taints_match(self->taints.terminating, node);
    bool news = rk_taints_record(self->taints.terminating, name, key);
    if (news) {
        rk_log(RK_INFO, key[0] ? "node_doomed" : "node_cleared",
               RK_FIELDS(RK_TEXT("node", name), RK_TEXT("taint", key)), "%s",
               key[0] ? "a taint announces the node's end" : "the taint or the node is gone");
    }
    rk_taints *unreachable = self->taints.unreachable;
    if (rk_taints_record(unreachable, name, rk_taints_match(unreachable, node)) || news) {
        rk_placements_enqueue(self->placements, "spec.nodeName", name, self->queue);
    }
}

static void node_changed(void *context, rk_kube_change change, const cJSON *node) {
    record_node(context, rk_json_text(node, "metadata.name"),
                change == RK_KUBE_DELETED ? NULL : node);
}

static void forget_missing_nodes(worker *self, rk_taints *taints, const cJSON *nodes) {
    cJSON *missing = rk_taints_nodes(taints);
    const cJSON *node = NULL;
    cJSON_ArrayForEach(node, nodes) {
        cJSON_DeleteItemFromObjectCaseSensitive(missing, rk_json_text(node, "metadata.name"));
    }
    cJSON_ArrayForEach(node, missing) {
        record_node(self, node->string, NULL);
    }
    cJSON_Delete(missing);
}

static void nodes_listed(void *context, const cJSON *nodes) {
    worker *self = context;
    const cJSON *node = NULL;
    cJSON_ArrayForEach(node, nodes) {
        node_changed(self, RK_KUBE_ADDED, node);
    }
    forget_missing_nodes(self, self->taints.terminating, nodes);
    forget_missing_nodes(self, self->taints.unreachable, nodes);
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
    reknit_status status = rk_reconcile(&api, &self->taints, task.ring.text,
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
        log_failure(&api, task.ring.text, &error);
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

static void *(*const THREADS[])(void *) = {
    watch_rings, watch_pods, watch_running, watch_pod_statuses, watch_budgets, watch_nodes, work};

struct rk_controller {
    rk_workqueue *queue;
    rk_node_taints taints;
    rk_placements *placements;
    worker workers[RK_COUNT(THREADS)];
    size_t started;
};

static reknit_status start_worker(rk_controller *controller, const char *account, rk_error *error) {
    worker *next = &controller->workers[controller->started];
    next->queue = controller->queue;
    next->taints = controller->taints;
    next->placements = controller->placements;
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
    self->placements = rk_placements_new();
    self->taints =
        (rk_node_taints){rk_taints_new_terminating(extra_taints), rk_taints_new_unreachable()};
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
    rk_taints_free(controller->taints.terminating);
    rk_taints_free(controller->taints.unreachable);
    rk_placements_free(controller->placements);
    rk_workqueue_free(controller->queue);
    free(controller);
}
