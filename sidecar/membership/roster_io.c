#include "membership/roster_io.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"

enum {
    COMPLAINT_PERIOD_MS = 30000
};

typedef enum {
    ERRAND_NONE,
    ERRAND_READ,
    ERRAND_WRITE
} errand_kind;

struct rk_roster_io {
    rk_store *store;
    rk_control *control;
    pthread_mutex_t lock;
    pthread_cond_t changed;

    /* The roster thread owns the last three from when an errand is set until it is answered. */
    errand_kind errand;
    bool answered;
    rk_roster roster;
    reknit_status status;
    rk_error error;

    uint64_t wanted_watch; /* counts the member's wishes; 0 for none */
    uint64_t watches;
    uint64_t running_watch;
    rk_pod *pods; /* a list that is yet to be delivered, or NULL */
    size_t pod_count;
};

/* Says when an outage begins and ends, and now and then that it lasts. */
static void report_health(const rk_roster_io *roster_io, int64_t *complained_at) {
    bool healthy = roster_io->status == REKNIT_OK || roster_io->status == REKNIT_MISMATCH;
    if (healthy && *complained_at != 0) {
        *complained_at = 0;
        rk_log(RK_INFO, "roster_available", NULL, "The roster can be reached again.");
    } else if (!healthy &&
               (*complained_at == 0 || rk_now_ms() - *complained_at > COMPLAINT_PERIOD_MS)) {
        *complained_at = rk_now_ms();
        rk_log(RK_WARN, "roster_unavailable", RK_FIELDS(RK_TEXT("error", roster_io->error.text)),
               "The roster cannot be reached. A whole ring trains on, and changes to it wait.");
    }
}

static void *run_errands(void *argument) {
    rk_roster_io *roster_io = argument;
    rk_store *store = roster_io->store;
    int64_t complained_at = 0;
    for (;;) {
        pthread_mutex_lock(&roster_io->lock);
        while (roster_io->errand == ERRAND_NONE || roster_io->answered) {
            pthread_cond_wait(&roster_io->changed, &roster_io->lock);
        }
        errand_kind errand = roster_io->errand;
        pthread_mutex_unlock(&roster_io->lock);

        roster_io->status = errand == ERRAND_READ
                                ? store->read(store, &roster_io->roster, &roster_io->error)
                                : store->write(store, &roster_io->roster, &roster_io->error);
        report_health(roster_io, &complained_at);

        pthread_mutex_lock(&roster_io->lock);
        roster_io->answered = true;
        pthread_mutex_unlock(&roster_io->lock);
        rk_control_wake(roster_io->control);
    }
    return NULL;
}

static void take_pods(void *context, const rk_pod *pods, size_t count) {
    rk_roster_io *roster_io = context;
    rk_pod *copy = rk_allocate(count, sizeof *copy);
    for (size_t i = 0; i < count; i++) {
        copy[i] = pods[i];
    }
    pthread_mutex_lock(&roster_io->lock);
    if (roster_io->running_watch == roster_io->wanted_watch) {
        free(roster_io->pods);
        roster_io->pods = copy;
        roster_io->pod_count = count;
        copy = NULL;
    }
    pthread_mutex_unlock(&roster_io->lock);
    free(copy);
    rk_control_wake(roster_io->control);
}

static bool watch_is_wanted(void *context) {
    rk_roster_io *roster_io = context;
    pthread_mutex_lock(&roster_io->lock);
    bool wanted = roster_io->running_watch == roster_io->wanted_watch;
    pthread_mutex_unlock(&roster_io->lock);
    return wanted;
}

static void *run_watches(void *argument) {
    rk_roster_io *roster_io = argument;
    for (;;) {
        pthread_mutex_lock(&roster_io->lock);
        while (roster_io->wanted_watch == 0) {
            pthread_cond_wait(&roster_io->changed, &roster_io->lock);
        }
        roster_io->running_watch = roster_io->wanted_watch;
        pthread_mutex_unlock(&roster_io->lock);
        roster_io->store->watch_pods(roster_io->store, take_pods, watch_is_wanted, roster_io);
    }
    return NULL;
}

reknit_status rk_roster_io_start(rk_store *store, rk_control *control, rk_roster_io **roster_io,
                                 rk_error *error) {
    *roster_io = rk_allocate(1, sizeof **roster_io);
    **roster_io = (rk_roster_io){.store = store,
                                 .control = control,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER};
    RK_TRY(rk_thread_start("roster", run_errands, *roster_io, error));
    return rk_thread_start("pods", run_watches, *roster_io, error);
}

static void set_errand(rk_roster_io *roster_io, errand_kind errand) {
    pthread_mutex_lock(&roster_io->lock);
    RK_ASSERT(roster_io->errand == ERRAND_NONE);
    roster_io->errand = errand;
    pthread_cond_broadcast(&roster_io->changed);
    pthread_mutex_unlock(&roster_io->lock);
}

void rk_roster_io_read(rk_roster_io *roster_io) {
    set_errand(roster_io, ERRAND_READ);
}

void rk_roster_io_write(rk_roster_io *roster_io, const rk_roster *roster) {
    rk_roster_copy(&roster_io->roster, roster);
    set_errand(roster_io, ERRAND_WRITE);
}

void rk_roster_io_watch_pods(rk_roster_io *roster_io, bool wanted) {
    pthread_mutex_lock(&roster_io->lock);
    roster_io->wanted_watch = wanted ? ++roster_io->watches : 0;
    free(roster_io->pods);
    roster_io->pods = NULL;
    pthread_cond_broadcast(&roster_io->changed);
    pthread_mutex_unlock(&roster_io->lock);
}

void rk_roster_io_deliver(rk_roster_io *roster_io, rk_member *member, int64_t now) {
    pthread_mutex_lock(&roster_io->lock);
    errand_kind answered = roster_io->answered ? roster_io->errand : ERRAND_NONE;
    if (roster_io->answered) {
        roster_io->errand = ERRAND_NONE;
        roster_io->answered = false;
    }
    rk_pod *pods = roster_io->pods;
    size_t pod_count = roster_io->pod_count;
    roster_io->pods = NULL;
    pthread_mutex_unlock(&roster_io->lock);

    /* The list first: the answer may end the leadership that it was made for. */
    if (pods) {
        rk_member_pods(member, pods, pod_count);
        free(pods);
    }
    if (answered == ERRAND_READ) {
        rk_member_roster_read(member, now, roster_io->status, &roster_io->roster,
                              &roster_io->error);
    } else if (answered == ERRAND_WRITE) {
        rk_member_roster_written(member, now, roster_io->status, roster_io->roster.version);
    }
}
