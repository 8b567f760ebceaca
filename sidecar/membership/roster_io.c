#include "membership/roster_io.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/worker.h"

enum {
    OUTAGE_LOG_INTERVAL_MS = 30000
};

typedef struct {
    bool is_write;
    reknit_status status;
    rk_error error;
} request;

struct rk_roster_io {
    rk_store *store;
    rk_control *control;

    rk_worker_thread *requests;
    rk_roster roster;         /* to write, or as read; the thread's while a request is under way */
    int64_t outage_logged_at; /* 0 while the store can be reached */

    rk_worker_thread *watches;
    uint64_t last_watch;   /* watches of the job's pods are numbered from 1 */
    pthread_mutex_t lock;  /* for the rest */
    uint64_t wanted_watch; /* 0 for none */
    uint64_t running_watch;
    rk_pod *pods; /* a list that is yet to be delivered, or NULL */
    size_t pod_count;
};

static void wake_membership_thread(void *context) {
    const rk_roster_io *io = context;
    rk_control_wake(io->control);
}

/* Logs when an outage of the store begins and ends, and now and then that it lasts. */
static void log_outage(rk_roster_io *io, const request *done) {
    bool reached = done->status == REKNIT_OK || done->status == REKNIT_MISMATCH;
    if (reached && io->outage_logged_at != 0) {
        io->outage_logged_at = 0;
        rk_log(RK_INFO, "roster_available", NULL, "The roster can be reached again.");
    } else if (!reached && (io->outage_logged_at == 0 ||
                            rk_now_ms() - io->outage_logged_at > OUTAGE_LOG_INTERVAL_MS)) {
        io->outage_logged_at = rk_now_ms();
        rk_log(RK_WARN, "roster_unavailable", RK_FIELDS(RK_TEXT("error", done->error.text)),
               "The roster cannot be reached. A whole ring trains on, and changes to it wait.");
    }
}

static void run_request(void *context, void *task) {
    rk_roster_io *io = context;
    request *next = task;
    next->status = next->is_write ? io->store->write(io->store, &io->roster, &next->error)
                                  : io->store->read(io->store, &io->roster, &next->error);
    log_outage(io, next);
}

static void take_pods(void *context, const rk_pod *pods, size_t count) {
    rk_roster_io *io = context;
    rk_pod *copy = rk_allocate(count, sizeof *copy);
    for (size_t i = 0; i < count; i++) {
        copy[i] = pods[i];
    }
    pthread_mutex_lock(&io->lock);
    if (io->running_watch == io->wanted_watch) {
        free(io->pods);
        io->pods = copy;
        io->pod_count = count;
        copy = NULL;
    }
    pthread_mutex_unlock(&io->lock);
    free(copy);
    wake_membership_thread(io);
}

static bool watch_is_wanted(void *context) {
    rk_roster_io *io = context;
    pthread_mutex_lock(&io->lock);
    bool wanted = io->running_watch == io->wanted_watch;
    pthread_mutex_unlock(&io->lock);
    return wanted;
}

static bool begin_wanted_watch(rk_roster_io *io) {
    pthread_mutex_lock(&io->lock);
    uint64_t watch = io->running_watch = io->wanted_watch;
    pthread_mutex_unlock(&io->lock);
    return watch != 0;
}

/* The task only starts this loop, which follows whichever watch is wanted by then. */
static void run_watches(void *context, void *task) {
    (void)task;
    rk_roster_io *io = context;
    while (begin_wanted_watch(io)) {
        io->store->watch_pods(io->store, take_pods, watch_is_wanted, io);
    }
}

reknit_status rk_roster_io_start(rk_store *store, rk_control *control, rk_roster_io **roster_io,
                                 rk_error *error) {
    rk_roster_io *io = *roster_io = rk_allocate(1, sizeof *io);
    *io = (rk_roster_io){.store = store, .control = control, .lock = PTHREAD_MUTEX_INITIALIZER};
    rk_worker_options requests = {.name = "roster",
                                  .task_size = sizeof(request),
                                  .capacity = 1,
                                  .context = io,
                                  .run = run_request,
                                  .finished = wake_membership_thread};
    rk_worker_options watches = {.name = "pods",
                                 .task_size = sizeof io->last_watch,
                                 .capacity = 2, /* one that is ending, and the next */
                                 .context = io,
                                 .run = run_watches};
    RK_TRY(rk_worker_thread_start(&requests, &io->requests, error));
    return rk_worker_thread_start(&watches, &io->watches, error);
}

static void submit(rk_roster_io *io, bool is_write) {
    bool was_idle = rk_worker_submit(io->requests, &(request){.is_write = is_write});
    RK_ASSERT(was_idle);
}

void rk_roster_io_read(rk_roster_io *io) {
    submit(io, false);
}

void rk_roster_io_write(rk_roster_io *io, const rk_roster *roster) {
    rk_roster_copy(&io->roster, roster);
    submit(io, true);
}

void rk_roster_io_watch_pods(rk_roster_io *io, bool wanted) {
    pthread_mutex_lock(&io->lock);
    io->wanted_watch = wanted ? ++io->last_watch : 0;
    free(io->pods);
    io->pods = NULL;
    pthread_mutex_unlock(&io->lock);
    if (wanted) {
        rk_worker_submit(io->watches, &io->last_watch);
    }
}

void rk_roster_io_deliver(rk_roster_io *io, rk_member *member, int64_t now) {
    request done;
    bool has_result = rk_worker_collect(io->requests, &done);
    pthread_mutex_lock(&io->lock);
    rk_pod *pods = io->pods;
    size_t pod_count = io->pod_count;
    io->pods = NULL;
    pthread_mutex_unlock(&io->lock);

    /* The list goes first: only a leader wants it, and the result may end this one's leadership. */
    if (pods) {
        rk_member_pods(member, pods, pod_count);
        free(pods);
    }
    if (has_result && done.is_write) {
        rk_member_roster_written(member, now, done.status, io->roster.version);
    } else if (has_result) {
        rk_member_roster_read(member, now, done.status, &io->roster, &done.error);
    }
}
