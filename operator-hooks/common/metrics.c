#include "common/metrics.h"

#include <pthread.h>

#include "base/log.h"
#include "base/thread.h"
#include "common/ring.h"
#include "http/prometheus.h"
#include "http/server.h"
#include "protocol/roster.h"

typedef enum {
    ALLOWED,
    REFUSED,
    ADMISSION_FAILED,
    MALFORMED,
    UNTRUSTED
} admission_outcome;

typedef enum {
    RECONCILED,
    CONFLICT,
    RECONCILE_FAILED
} reconcile_outcome;

enum {
    MAX_OUTCOMES = UNTRUSTED + 1
};

/* Something that is timed, and counted by its outcome. */
typedef struct {
    const char *count_name;
    const char *count_help;
    const char *time_name;
    const char *time_help;
    const char *outcomes[MAX_OUTCOMES];
    rk_figure counts[MAX_OUTCOMES];
    rk_histogram time;
} work;

static work admissions = {
    .count_name = "reknit_operator_admissions_total",
    .count_help = "Reviews of pods and workloads.",
    .time_name = "reknit_operator_admission_duration_seconds",
    .time_help = "From a whole review to its answer.",
    .outcomes = {[ALLOWED] = "allowed",
                 [REFUSED] = "refused",
                 [ADMISSION_FAILED] = "error",
                 [MALFORMED] = "malformed",
                 [UNTRUSTED] = "untrusted"},
};

static work reconciles = {
    .count_name = "reknit_operator_reconciles_total",
    .count_help = "Passes over one Ring.",
    .time_name = "reknit_operator_reconcile_duration_seconds",
    .time_help = "The length of those passes.",
    .outcomes = {[RECONCILED] = "ok", [CONFLICT] = "conflict", [RECONCILE_FAILED] = "error"},
};

static rk_figure watch_failures;
static rk_figure certificate_expiry;

static pthread_mutex_t rings_lock = PTHREAD_MUTEX_INITIALIZER;
static cJSON *states; /* of the Rings, by UID; NULL until they are listed */

void rk_metrics_note_admission(const cJSON *reply, int64_t microseconds) {
    admission_outcome outcome = MALFORMED;
    if (rk_json_true(reply, "response.allowed")) {
        outcome = ALLOWED;
    } else if (reply) {
        outcome =
            rk_json_integer(reply, "response.status.code", 0) < 500 ? REFUSED : ADMISSION_FAILED;
    }
    rk_figure_add(&admissions.counts[outcome], 1);
    rk_histogram_add(&admissions.time, microseconds);
}

void rk_metrics_note_unauthenticated(void) {
    rk_figure_add(&admissions.counts[UNTRUSTED], 1);
}

void rk_metrics_note_reconcile(reknit_status status, int64_t microseconds) {
    reconcile_outcome failure = status == REKNIT_MISMATCH ? CONFLICT : RECONCILE_FAILED;
    rk_figure_add(&reconciles.counts[status == REKNIT_OK ? RECONCILED : failure], 1);
    rk_histogram_add(&reconciles.time, microseconds);
}

void rk_metrics_note_watch_failure(void) {
    rk_figure_add(&watch_failures, 1);
}

void rk_metrics_note_certificate(int64_t expiry) {
    rk_figure_set(&certificate_expiry, (uint64_t)RK_MAX(expiry, 0));
}

static void put_state(const cJSON *ring) {
    cJSON *state = rk_json_put(states, rk_json_text(ring, "metadata.uid"), rk_json_new_object());
    /* A Ring has no status until a sidecar writes one. */
    const char *phase = rk_json_text(ring, "status.phase");
    rk_json_put_text(state, "phase", phase[0] ? phase : rk_phase_name(RK_PHASE_FORMING));
    rk_json_put_bool(state, "idle", !rk_ring_ended(ring) && !rk_ring_marked(ring, true));
}

void rk_metrics_note_rings(const cJSON *list) {
    pthread_mutex_lock(&rings_lock);
    cJSON_Delete(states);
    states = rk_json_new_object();
    const cJSON *ring = NULL;
    cJSON_ArrayForEach(ring, list) {
        put_state(ring);
    }
    pthread_mutex_unlock(&rings_lock);
}

void rk_metrics_note_ring(rk_kube_change change, const cJSON *ring) {
    pthread_mutex_lock(&rings_lock);
    if (change == RK_KUBE_DELETED) {
        cJSON_DeleteItemFromObjectCaseSensitive(states, rk_json_text(ring, "metadata.uid"));
    } else {
        put_state(ring);
    }
    pthread_mutex_unlock(&rings_lock);
}

static void put_rings(rk_buffer *text) {
    rk_metric rings = rk_metric_begin(text, "gauge", "reknit_operator_rings", "phase",
                                      "The Rings of all namespaces.");
    pthread_mutex_lock(&rings_lock);
    const cJSON *state = NULL;
    for (rk_phase phase = 0; states && phase < RK_PHASES; phase++) {
        double count = 0;
        cJSON_ArrayForEach(state, states) {
            count += rk_json_is(state, "phase", rk_phase_name(phase));
        }
        rk_metric_put(&rings, rk_phase_name(phase), count);
    }
    double idle = 0;
    cJSON_ArrayForEach(state, states) {
        idle += rk_json_true(state, "idle");
    }
    if (states) {
        rk_put_metric(text, "gauge", "reknit_operator_idle_rings", idle,
                      "Those that have not ended, and have no running pod.");
    }
    pthread_mutex_unlock(&rings_lock);
}

static void put_work(rk_buffer *text, work *kind) {
    rk_metric count =
        rk_metric_begin(text, "counter", kind->count_name, "outcome", kind->count_help);
    for (size_t i = 0; i < MAX_OUTCOMES && kind->outcomes[i]; i++) {
        rk_metric_put(&count, kind->outcomes[i], rk_figure_get(&kind->counts[i]));
    }
    rk_metric time = rk_metric_begin(text, "histogram", kind->time_name, NULL, kind->time_help);
    rk_metric_put_histogram(&time, NULL, &kind->time);
}

void rk_metrics_describe_operator(rk_buffer *text) {
    put_work(text, &admissions);
    put_work(text, &reconciles);
    put_rings(text);
    rk_put_metric(text, "counter", "reknit_operator_watch_failures_total",
                  rk_figure_get(&watch_failures), "Lists and watches that had to be tried again.");
    rk_put_metric(text, "gauge", "reknit_operator_certificate_expiry_timestamp_seconds",
                  rk_figure_get(&certificate_expiry), "When the webhook's certificate expires.");
}

void rk_metrics_serve(uint16_t port) {
    static const rk_http_routes site = {.metrics = rk_metrics_describe_operator};
    rk_http_server *web = NULL;
    rk_error error;
    /* The first takes IPv4 too, but the kernel may have no IPv6. */
    bool open = rk_http_server_open(&site, "::", port, &web, &error) == REKNIT_OK ||
                rk_http_server_open(&site, "0.0.0.0", port, &web, &error) == REKNIT_OK;
    if (!open || rk_thread_start("metrics", rk_http_server_serve, web, &error) != REKNIT_OK) {
        rk_log(RK_WARN, "http_unavailable", NULL, "going on without metrics: %s", error.text);
    }
}
