#include "telemetry/stats.h"

#include <pthread.h>

#include "base/clock.h"

static rk_counters counters;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rk_stats_snapshot posted;

rk_counters *rk_stats_counters(void) {
    return &counters;
}

void rk_stats_count(rk_recovery_kind kind) {
    rk_figure_add(&counters.recoveries[kind], 1);
}

void rk_stats_add_pause(int64_t wait_ms, int64_t transfer_ms, int64_t replay_ms) {
    const int64_t phases[RK_PAUSE_PHASES] = {wait_ms, transfer_ms, replay_ms};
    for (size_t phase = 0; phase < RK_PAUSE_PHASES; phase++) {
        uint64_t length = (uint64_t)RK_MAX(phases[phase], 0);
        rk_figure_add(&counters.pause_ms[phase], length);
        rk_figure_set(&counters.last_pause_ms[phase], length);
    }
    rk_figure_add(&counters.pauses, 1);
}

/* Only the posting thread writes `posted`, so it may read it unlocked. */
static bool is_posted(const rk_view *view, const rk_own_state *own) {
    return view->roster.revision == posted.view.roster.revision &&
           view->failure == posted.view.failure &&
           strcmp(view->notice.source, posted.view.notice.source) == 0 &&
           rk_hints_equal(&view->hints, &posted.view.hints) && own->role == posted.own.role &&
           own->slot == posted.own.slot && own->begun == posted.own.begun &&
           own->paused == posted.own.paused && own->catching_up == posted.own.catching_up;
}

void rk_stats_post(const rk_view *view, const rk_own_state *own) {
    if (is_posted(view, own)) {
        return;
    }
    pthread_mutex_lock(&lock);
    posted.version++;
    posted.own = *own;
    rk_view_copy(&posted.view, view);
    rk_timeline_note(&posted.timeline, rk_now_ms(), view, own);
    pthread_mutex_unlock(&lock);
}

const rk_stats_snapshot *rk_stats_take_snapshot(void) {
    static rk_stats_snapshot copy;
    pthread_mutex_lock(&lock);
    if (copy.version != posted.version) {
        copy.version = posted.version;
        copy.own = posted.own;
        rk_view_copy(&copy.view, &posted.view);
        rk_timeline_copy(&copy.timeline, &posted.timeline);
    }
    pthread_mutex_unlock(&lock);
    return &copy;
}

const char *rk_pause_phase_name(rk_pause_phase phase) {
    static const char *const names[RK_PAUSE_PHASES] = {
        [RK_PAUSE_WAIT] = "wait", [RK_PAUSE_TRANSFER] = "transfer", [RK_PAUSE_REPLAY] = "replay"};
    return names[phase];
}

const char *rk_role_name(rk_role role) {
    static const char *const names[] = {[RK_ROLE_SPARE] = "spare",
                                        [RK_ROLE_UNDERSTUDY] = "understudy",
                                        [RK_ROLE_ACTIVE] = "active",
                                        [RK_ROLE_RETIRING] = "retiring"};
    return names[role];
}
