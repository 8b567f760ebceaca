/* A background thread for tasks that may block, such as a write to a disk or to the API server. It
 * runs them one at a time, in order, until the process ends. A task is a struct of the caller's,
 * copied in by submit and, with its results, out by collect. Every function is thread-safe. */
#pragma once

#include "base/status.h"

typedef struct rk_worker_thread rk_worker_thread;

typedef struct {
    const char *name; /* of the thread: at most 15 bytes */
    size_t task_size;
    size_t capacity; /* the most tasks that are queued, running or waiting to be collected */
    void *context;
    void (*run)(void *context, void *task);
    /* Called on the thread once a task can be collected, to wake whoever collects it. If it is
     * NULL, tasks have no results, and each is discarded when it has run. */
    void (*finished)(void *context);
} rk_worker_options;

REKNIT_MUST_USE reknit_status rk_worker_thread_start(const rk_worker_options *options,
                                                     rk_worker_thread **worker, rk_error *error);

/* Never waits. False if there is no room, and then the task will not run. */
bool rk_worker_submit(rk_worker_thread *worker, const void *task);

/* Never waits. Takes the oldest finished task, or returns false if there is none. */
bool rk_worker_collect(rk_worker_thread *worker, void *task);

/* Waits until the tasks submitted so far have run. False if the time ran out first. */
bool rk_worker_wait(rk_worker_thread *worker, int64_t timeout_ms);
