#include "roster/ring_watch.h"

#include <pthread.h>

#include "base/clock.h"
#include "roster/pod_view.h"

enum {
    FIRST_WARNING_MS = 10000,
    WARNING_INTERVAL_MS = 60000,
};

typedef struct {
    const rk_ring_watch *options;
    pthread_mutex_t lock; /* for the rest */
    rk_pod_view view;
    int64_t quiet_until_ms;
    bool stopped;
} watch;

static void on_pods_listed(void *context, const cJSON *pods) {
    watch *self = context;
    pthread_mutex_lock(&self->lock);
    rk_pod_view_list(&self->view, pods, rk_now_ms());
    pthread_mutex_unlock(&self->lock);
}

static void on_pod_changed(void *context, rk_kube_change change, const cJSON *pod) {
    watch *self = context;
    pthread_mutex_lock(&self->lock);
    rk_pod_view_change(&self->view, change, pod, rk_now_ms());
    pthread_mutex_unlock(&self->lock);
}

static void on_ring_changed(void *context, rk_kube_change change, const cJSON *ring) {
    watch *self = context;
    pthread_mutex_lock(&self->lock);
    bool gone = change == RK_KUBE_DELETED || !ring;
    rk_pod_view_spec(&self->view, gone ? NULL : rk_json_member(ring, "spec"));
    if (gone || rk_json_get(ring, "metadata.deletionTimestamp")) {
        rk_pod_view_ring_deleted(&self->view);
    }
    pthread_mutex_unlock(&self->lock);
}

static void on_ring_listed(void *context, const cJSON *rings) {
    on_ring_changed(context, RK_KUBE_ADDED, rings->child);
}

static void on_failure(void *context, const rk_error *error) {
    watch *self = context;
    pthread_mutex_lock(&self->lock);
    if (rk_now_ms() >= self->quiet_until_ms) {
        self->quiet_until_ms = rk_now_ms() + WARNING_INTERVAL_MS;
        rk_log(RK_WARN, "roster_unavailable", NULL, "Cannot watch the job's pods and Ring: %s",
               error->text);
    }
    pthread_mutex_unlock(&self->lock);
}

static bool pods_are_wanted(void *context) {
    const watch *self = context;
    return self->options->keep_going(self->options->context);
}

static bool ring_is_wanted(void *context) {
    watch *self = context;
    pthread_mutex_lock(&self->lock);
    bool wanted = !self->stopped;
    pthread_mutex_unlock(&self->lock);
    return wanted;
}

static void *follow_ring(void *context) {
    watch *self = context;
    rk_kube *kube = self->options->ring_client;
    rk_buffer path = {0};
    rk_buffer name = {0};
    rk_kube_put_path(&path, "/apis/" RK_RING_API, rk_kube_namespace(kube), "rings", NULL);
    /* With this selector, a Role that names the Ring allows the listing. */
    rk_put_format(&name, "metadata.name=%s", self->options->ring);
    rk_kube_query query = {.path = rk_buffer_text(&path), .fields = rk_buffer_text(&name)};
    rk_kube_watch(kube, &query,
                  &(rk_kube_watcher){.listed = on_ring_listed,
                                     .changed = on_ring_changed,
                                     .failed = on_failure,
                                     .keep_going = ring_is_wanted,
                                     .context = self});
    rk_buffer_free(&name);
    rk_buffer_free(&path);
    return NULL;
}

static void follow_pods(watch *self) {
    rk_kube *kube = self->options->pod_client;
    rk_buffer path = {0};
    rk_buffer labels = {0};
    rk_kube_put_path(&path, "/api/v1", rk_kube_namespace(kube), "pods", NULL);
    rk_put_format(&labels, "reknit.dev/ring=%s", self->options->ring);
    /* A pod that ends leaves this selection, which the API reports as a deletion. */
    rk_kube_query query = {.path = rk_buffer_text(&path),
                           .labels = rk_buffer_text(&labels),
                           .fields = "status.phase!=Succeeded,status.phase!=Failed",
                           .keep =
                               (const char *const[]){"metadata.uid", "metadata.deletionTimestamp",
                                                     "metadata.deletionGracePeriodSeconds",
                                                     "spec.nodeName", "status.conditions", NULL}};
    rk_kube_watch(kube, &query,
                  &(rk_kube_watcher){.listed = on_pods_listed,
                                     .changed = on_pod_changed,
                                     .failed = on_failure,
                                     .keep_going = pods_are_wanted,
                                     .context = self});
    rk_buffer_free(&labels);
    rk_buffer_free(&path);
}

void rk_ring_watch_run(const rk_ring_watch *options) {
    /* Refusals are normal at first, until the operator has made the RoleBinding. */
    watch self = {.options = options,
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .view = {.handler = options->handler, .context = options->context},
                  .quiet_until_ms = rk_now_ms() + FIRST_WARNING_MS};
    rk_pod_view_spec(&self.view, options->spec);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, follow_ring, &self) == 0;
    if (!started) {
        rk_log(RK_WARN, "roster_unavailable", NULL, "Cannot start a thread, so taints go unseen.");
    }
    follow_pods(&self);
    pthread_mutex_lock(&self.lock);
    self.stopped = true;
    pthread_mutex_unlock(&self.lock);
    if (started) {
        pthread_join(thread, NULL);
    }
    rk_pod_view_free(&self.view);
}
