#include "telemetry/status_server.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/worker.h"
#include "http/server.h"
#include "telemetry/metrics.h"
#include "telemetry/stats.h"
#include "telemetry/status_json.h"

__asm__(".pushsection .rodata\n"
        ".globl rk_status_page\n"
        ".hidden rk_status_page\n"
        "rk_status_page:\n"
        ".incbin \"sidecar/telemetry/status_page.html\"\n"
        ".byte 0\n"
        ".popsection");
extern const char rk_status_page[];

static const rk_identity *own_identity;
static uint16_t wanted_port;
static rk_worker_thread *thread; /* NULL if there is to be no server, or once it has its task */

static void put_track(cJSON *slot, const rk_track *track) {
    cJSON *changes = rk_json_put_array(slot, "track");
    for (uint32_t i = 0; i < track->count; i++) {
        cJSON *change = rk_json_put_array(changes, NULL);
        rk_json_put_integer(change, NULL, track->times[i]);
        rk_json_put_text(change, NULL, rk_activity_name(track->activities[i]));
    }
}

static void put_job(cJSON *job, const rk_stats_snapshot *snapshot) {
    const rk_roster *roster = &snapshot->view.roster;
    cJSON *slots = rk_status_json_put(job, &snapshot->view, own_identity->pod, snapshot->own.role,
                                      snapshot->own.slot);
    const rk_track *track = snapshot->timeline.tracks;
    for (cJSON *slot = slots->child; slot; slot = slot->next) {
        put_track(slot, track++);
    }
    rk_json_put_integer(job, "step", (int64_t)roster->step);
    rk_json_put_text(job, "rollback", roster->rollback.epoch > 1 ? roster->reason : "");
}

static void put_figure(cJSON *parent, const char *key, rk_figure *figure) {
    rk_json_put_integer(parent, key, (int64_t)rk_figure_get(figure));
}

/* Times are milliseconds on this process's clock. `job` is in the first message, and after each
 * change. */
static void feed(uint64_t *sent_version, rk_buffer *text) {
    const rk_stats_snapshot *snapshot = rk_stats_take_snapshot();
    rk_counters *counters = rk_stats_counters();
    int64_t now = rk_now_ms();
    cJSON *message = rk_json_new_object();
    rk_json_put_integer(message, "now", now);
    put_figure(message, "step", &counters->step);
    put_figure(message, "calls", &counters->calls);
    put_figure(message, "journal_bytes", &counters->journal_bytes);
    put_figure(message, "journal_limit_bytes", &counters->journal_limit_bytes);
    cJSON *spent = rk_json_put_object(message, "spent_ms");
    for (rk_activity activity = 0; activity < RK_WORKER_ACTIVITIES; activity++) {
        rk_json_put_integer(spent, rk_activity_name(activity),
                            rk_timeline_spent_ms(&snapshot->timeline, now, activity));
    }
    cJSON *pause = rk_json_put_object(message, "last_pause_ms");
    for (rk_pause_phase phase = 0; phase < RK_PAUSE_PHASES; phase++) {
        put_figure(pause, rk_pause_phase_name(phase), &counters->last_pause_ms[phase]);
    }
    if (*sent_version != snapshot->version) {
        *sent_version = snapshot->version;
        put_job(rk_json_put_object(message, "job"), snapshot);
    }
    rk_json_print(text, message);
    cJSON_Delete(message);
}

static void serve(void *context, void *task) {
    (void)context;
    static const rk_http_routes routes = {rk_metrics_describe, rk_status_page, feed};
    uint16_t port = *(const uint16_t *)task;
    rk_http_server *server = NULL;
    rk_error error;
    if (rk_http_server_open(&routes, own_identity->host, port, &server, &error) != REKNIT_OK) {
        rk_log(RK_WARN, "http_unavailable", RK_FIELDS(RK_NUMBER("port", port)),
               "This worker goes on without metrics and status page: %s. Choose another http-port.",
               error.text);
        return;
    }
    port = rk_http_server_port(server);
    rk_log(RK_INFO, "http_listening", RK_FIELDS(RK_NUMBER("port", port)),
           "The status page is at http://127.0.0.1:%u/ and the metrics are at /metrics.", port);
    rk_http_server_serve(server);
}

reknit_status rk_status_server_start(const rk_identity *identity, uint16_t port, rk_error *error) {
    own_identity = identity;
    wanted_port = port;
    rk_worker_options options = {
        .name = "http", .task_size = sizeof port, .capacity = 1, .run = serve};
    return rk_worker_thread_start(&options, &thread, error);
}

void rk_status_server_open(void) {
    if (thread) {
        rk_worker_submit(thread, &wanted_port);
        thread = NULL;
    }
}
