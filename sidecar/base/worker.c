#include "base/worker.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"

struct rk_worker_thread {
    rk_worker_options options;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    /* Counts of tasks, each at most the next. The thread alone touches task number `finished`. */
    uint64_t collected;
    uint64_t finished;
    uint64_t submitted;
    char *tasks; /* a circular buffer */
};

static void *task_at(const rk_worker_thread *worker, uint64_t number) {
    return worker->tasks + number % worker->options.capacity * worker->options.task_size;
}

static void *run_tasks(void *argument) {
    rk_worker_thread *worker = argument;
    const rk_worker_options *options = &worker->options;
    for (uint64_t number = 0;; number++) {
        pthread_mutex_lock(&worker->lock);
        while (worker->submitted == number) {
            pthread_cond_wait(&worker->changed, &worker->lock);
        }
        pthread_mutex_unlock(&worker->lock);

        options->run(options->context, task_at(worker, number));

        pthread_mutex_lock(&worker->lock);
        worker->finished++;
        worker->collected += !options->finished;
        pthread_mutex_unlock(&worker->lock);
        pthread_cond_broadcast(&worker->changed);
        if (options->finished) {
            options->finished(options->context);
        }
    }
    return NULL;
}

reknit_status rk_worker_thread_start(const rk_worker_options *options, rk_worker_thread **worker,
                                     rk_error *error) {
    rk_worker_thread *made = rk_allocate(1, sizeof *made);
    *made = (rk_worker_thread){.options = *options,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .changed = PTHREAD_COND_INITIALIZER,
                               .tasks = rk_allocate(options->capacity, options->task_size)};
    *worker = made;
    return rk_thread_start(options->name, run_tasks, made, error);
}

bool rk_worker_submit(rk_worker_thread *worker, const void *task) {
    pthread_mutex_lock(&worker->lock);
    bool has_room = worker->submitted - worker->collected < worker->options.capacity;
    if (has_room) {
        memcpy(task_at(worker, worker->submitted++), task, worker->options.task_size);
    }
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_broadcast(&worker->changed);
    return has_room;
}

bool rk_worker_collect(rk_worker_thread *worker, void *task) {
    pthread_mutex_lock(&worker->lock);
    bool has_result = worker->collected < worker->finished;
    if (has_result) {
        memcpy(task, task_at(worker, worker->collected++), worker->options.task_size);
    }
    pthread_mutex_unlock(&worker->lock);
    return has_result;
}

bool rk_worker_wait(rk_worker_thread *worker, int64_t timeout_ms) {
    int64_t until_ms = rk_now_ms() + timeout_ms;
    struct timespec until = {until_ms / 1000, until_ms % 1000 * 1000000};
    pthread_mutex_lock(&worker->lock);
    uint64_t wanted = worker->submitted;
    while (worker->finished < wanted &&
           pthread_cond_clockwait(&worker->changed, &worker->lock, CLOCK_MONOTONIC, &until) == 0) {
    }
    bool done = worker->finished >= wanted;
    pthread_mutex_unlock(&worker->lock);
    return done;
}
