#include "telemetry/status_server.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/thread.h"
#include "http/server.h"
#include "telemetry/metrics.h"
#include "telemetry/stats.h"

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
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER;
static bool may_open;

static void put_slot(cJSON *item, const rk_stats_snapshot *picture, uint32_t slot) {
    const rk_roster *roster = &picture->view.roster;
    const rk_slot *handover_seat = rk_roster_handover_seat(roster, slot);
    rk_json_put_text(item, "pod", roster->slots[slot].member.pod);
    rk_json_put_text(item, "node", roster->slots[slot].member.node);
    rk_json_put_text(item, "understudy", handover_seat->retiring ? "" : handover_seat->member.pod);
    const rk_track *track = &picture->timeline.tracks[slot];
    cJSON *changes = rk_json_put_array(item, "track");
    for (uint32_t i = 0; i < track->count; i++) {
        cJSON *change = rk_json_put_array(changes, NULL);
        rk_json_put_integer(change, NULL, track->times[i]);
        rk_json_put_text(change, NULL, rk_activity_name(track->activities[i]));
    }
}

static void put_job(cJSON *job, const rk_stats_snapshot *picture) {
    const rk_view *view = &picture->view;
    const rk_roster *roster = &view->roster;
    rk_json_put_text(job, "pod", own_identity->pod);
    rk_json_put_text(job, "role", rk_role_name(picture->own.role));
    rk_json_put_integer(job, "slot", picture->own.slot);
    rk_json_put_text(job, "notice", view->notice.source);
    rk_json_put_text(job, "phase", rk_phase_name(roster->phase));
    rk_json_put_text(job, "leader", roster->leader.pod);
    rk_json_put_integer(job, "epoch", (int64_t)roster->epoch);
    rk_json_put_integer(job, "step", (int64_t)roster->step);
    rk_json_put_integer(job, "spares", roster->spares);
    rk_json_put_integer(job, "recoveries", roster->recoveries);
    rk_json_put_text(job, "failure", view->failure ? view->reason : "");
    rk_json_put_text(job, "rollback", roster->rollback.epoch > 1 ? roster->reason : "");
    cJSON *slots = rk_json_put_array(job, "slots");
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        put_slot(rk_json_put_object(slots, NULL), picture, slot);
    }
}

static void put_figure(cJSON *parent, const char *key, rk_figure *figure) {
    rk_json_put_integer(parent, key, (int64_t)rk_figure_get(figure));
}

/* Times are milliseconds on this process's clock. `job` comes first, and then at each change. */
static void feed(uint64_t *told, rk_buffer *text) {
    const rk_stats_snapshot *picture = rk_stats_take_snapshot();
    rk_counters *figures = rk_stats_counters();
    int64_t now = rk_now_ms();
    cJSON *news = rk_json_new_object();
    rk_json_put_integer(news, "now", now);
    put_figure(news, "step", &figures->step);
    put_figure(news, "calls", &figures->calls);
    put_figure(news, "journal_bytes", &figures->journal_bytes);
    put_figure(news, "journal_limit_bytes", &figures->journal_limit_bytes);
    cJSON *spent = rk_json_put_object(news, "spent_ms");
    for (rk_activity activity = 0; activity < RK_WORKER_ACTIVITIES; activity++) {
        rk_json_put_integer(spent, rk_activity_name(activity),
                            rk_timeline_spent_ms(&picture->timeline, now, activity));
    }
    cJSON *pause = rk_json_put_object(news, "last_pause_ms");
    for (rk_pause_phase phase = 0; phase < RK_PAUSE_PHASES; phase++) {
        put_figure(pause, rk_pause_phase_name(phase), &figures->last_pause_ms[phase]);
    }
    if (*told != picture->version) {
        *told = picture->version;
        put_job(rk_json_put_object(news, "job"), picture);
    }
    rk_json_print(text, news);
    cJSON_Delete(news);
}

static void *run(void *argument) {
    (void)argument;
    static const rk_http_routes site = {rk_metrics_describe, rk_status_page, feed};
    pthread_mutex_lock(&lock);
    while (!may_open) {
        pthread_cond_wait(&opened, &lock);
    }
    pthread_mutex_unlock(&lock);
    rk_http_server *web = NULL;
    rk_error error;
    if (rk_http_server_open(&site, own_identity->host, wanted_port, &web, &error) != REKNIT_OK) {
        rk_log(RK_WARN, "http_unavailable", RK_FIELDS(RK_NUMBER("port", wanted_port)),
               "This worker goes on without metrics and status page: %s. Choose another http-port.",
               error.text);
        return NULL;
    }
    rk_log(RK_INFO, "http_listening", RK_FIELDS(RK_NUMBER("port", rk_http_server_port(web))),
           "The status page is at http://127.0.0.1:%u/ and the metrics are at /metrics.",
           rk_http_server_port(web));
    return rk_http_server_serve(web);
}

reknit_status rk_status_server_start(const rk_identity *identity, uint16_t port, rk_error *error) {
    own_identity = identity;
    wanted_port = port;
    return rk_thread_start("http", run, NULL, error);
}

void rk_status_server_open(void) {
    /* Only this thread writes the flag, so it may read it unlocked. */
    if (!may_open) {
        pthread_mutex_lock(&lock);
        may_open = true;
        pthread_cond_signal(&opened);
        pthread_mutex_unlock(&lock);
    }
}
