#include "daemon/clerk.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "daemon/thread.h"

enum {
    COMPLAINT_PERIOD_MS = 30000
};

typedef enum {
    ERRAND_NONE,
    ERRAND_READ,
    ERRAND_WRITE
} errand_kind;

struct rk_clerk {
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
static void report_health(const rk_clerk *clerk, int64_t *complained_at) {
    bool healthy = clerk->status == REKNIT_OK || clerk->status == REKNIT_MISMATCH;
    if (healthy && *complained_at != 0) {
        *complained_at = 0;
        rk_log(RK_INFO, "roster_available", NULL, "The roster can be reached again.");
    } else if (!healthy &&
               (*complained_at == 0 || rk_now_ms() - *complained_at > COMPLAINT_PERIOD_MS)) {
        *complained_at = rk_now_ms();
        rk_log(RK_WARN, "roster_unavailable", RK_FIELDS(RK_TEXT("error", clerk->error.text)),
               "The roster cannot be reached. A whole ring trains on, and changes to it wait.");
    }
}

static void *run_errands(void *argument) {
    rk_clerk *clerk = argument;
    rk_store *store = clerk->store;
    int64_t complained_at = 0;
    for (;;) {
        pthread_mutex_lock(&clerk->lock);
        while (clerk->errand == ERRAND_NONE || clerk->answered) {
            pthread_cond_wait(&clerk->changed, &clerk->lock);
        }
        errand_kind errand = clerk->errand;
        pthread_mutex_unlock(&clerk->lock);

        clerk->status = errand == ERRAND_READ ? store->read(store, &clerk->roster, &clerk->error)
                                              : store->write(store, &clerk->roster, &clerk->error);
        report_health(clerk, &complained_at);

        pthread_mutex_lock(&clerk->lock);
        clerk->answered = true;
        pthread_mutex_unlock(&clerk->lock);
        rk_control_wake(clerk->control);
    }
    return NULL;
}

static void take_pods(void *context, const rk_pod *pods, size_t count) {
    rk_clerk *clerk = context;
    rk_pod *copy = rk_allocate(count, sizeof *copy);
    for (size_t i = 0; i < count; i++) {
        copy[i] = pods[i];
    }
    pthread_mutex_lock(&clerk->lock);
    if (clerk->running_watch == clerk->wanted_watch) {
        free(clerk->pods);
        clerk->pods = copy;
        clerk->pod_count = count;
        copy = NULL;
    }
    pthread_mutex_unlock(&clerk->lock);
    free(copy);
    rk_control_wake(clerk->control);
}

static bool watch_is_wanted(void *context) {
    rk_clerk *clerk = context;
    pthread_mutex_lock(&clerk->lock);
    bool wanted = clerk->running_watch == clerk->wanted_watch;
    pthread_mutex_unlock(&clerk->lock);
    return wanted;
}

static void *run_watches(void *argument) {
    rk_clerk *clerk = argument;
    for (;;) {
        pthread_mutex_lock(&clerk->lock);
        while (clerk->wanted_watch == 0) {
            pthread_cond_wait(&clerk->changed, &clerk->lock);
        }
        clerk->running_watch = clerk->wanted_watch;
        pthread_mutex_unlock(&clerk->lock);
        clerk->store->watch_pods(clerk->store, take_pods, watch_is_wanted, clerk);
    }
    return NULL;
}

reknit_status rk_clerk_start(rk_store *store, rk_control *control, rk_clerk **clerk,
                             rk_error *error) {
    *clerk = rk_allocate(1, sizeof **clerk);
    **clerk = (rk_clerk){.store = store,
                         .control = control,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .changed = PTHREAD_COND_INITIALIZER};
    RK_TRY(rk_thread_start("roster", run_errands, *clerk, error));
    return rk_thread_start("pods", run_watches, *clerk, error);
}

static void set_errand(rk_clerk *clerk, errand_kind errand) {
    pthread_mutex_lock(&clerk->lock);
    RK_ASSERT(clerk->errand == ERRAND_NONE);
    clerk->errand = errand;
    pthread_cond_broadcast(&clerk->changed);
    pthread_mutex_unlock(&clerk->lock);
}

void rk_clerk_read(rk_clerk *clerk) {
    set_errand(clerk, ERRAND_READ);
}

void rk_clerk_write(rk_clerk *clerk, const rk_roster *roster) {
    rk_roster_copy(&clerk->roster, roster);
    set_errand(clerk, ERRAND_WRITE);
}

void rk_clerk_watch_pods(rk_clerk *clerk, bool wanted) {
    pthread_mutex_lock(&clerk->lock);
    clerk->wanted_watch = wanted ? ++clerk->watches : 0;
    free(clerk->pods);
    clerk->pods = NULL;
    pthread_cond_broadcast(&clerk->changed);
    pthread_mutex_unlock(&clerk->lock);
}

void rk_clerk_deliver(rk_clerk *clerk, rk_member *member, int64_t now) {
    pthread_mutex_lock(&clerk->lock);
    errand_kind answered = clerk->answered ? clerk->errand : ERRAND_NONE;
    if (clerk->answered) {
        clerk->errand = ERRAND_NONE;
        clerk->answered = false;
    }
    rk_pod *pods = clerk->pods;
    size_t pod_count = clerk->pod_count;
    clerk->pods = NULL;
    pthread_mutex_unlock(&clerk->lock);

    /* The list first: the answer may end the leadership that it was made for. */
    if (pods) {
        rk_member_pods(member, pods, pod_count);
        free(pods);
    }
    if (answered == ERRAND_READ) {
        rk_member_roster_read(member, now, clerk->status, &clerk->roster, &clerk->error);
    } else if (answered == ERRAND_WRITE) {
        rk_member_roster_written(member, now, clerk->status, clerk->roster.version);
    }
}
