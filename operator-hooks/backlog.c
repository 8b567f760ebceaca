#include "backlog.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"

struct rk_backlog {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    rk_task *tasks;
    size_t count;
    size_t capacity;
    bool closed;
};

rk_backlog *rk_backlog_new(void) {
    rk_backlog *backlog = rk_allocate(1, sizeof *backlog);
    pthread_mutex_init(&backlog->lock, NULL);
    pthread_cond_init(&backlog->changed, NULL);
    return backlog;
}

void rk_backlog_free(rk_backlog *backlog) {
    pthread_cond_destroy(&backlog->changed);
    pthread_mutex_destroy(&backlog->lock);
    free(backlog->tasks);
    free(backlog);
}

static bool same_ring(const rk_task *a, const rk_task *b) {
    return strcmp(a->ring.text, b->ring.text) == 0 &&
           strcmp(a->namespace_name.text, b->namespace_name.text) == 0;
}

static void put(rk_backlog *backlog, rk_task task, bool replace) {
    pthread_mutex_lock(&backlog->lock);
    size_t i = 0;
    while (i < backlog->count && !same_ring(&backlog->tasks[i], &task)) {
        i++;
    }
    if (i == backlog->count) {
        backlog->tasks = rk_grow(backlog->tasks, &backlog->capacity, ++backlog->count, sizeof task);
        backlog->tasks[i] = task;
    } else if (replace) {
        /* A busy Ring keeps its place in the line. */
        task.due_ms = RK_MIN(task.due_ms, backlog->tasks[i].due_ms);
        backlog->tasks[i] = task;
    }
    pthread_cond_signal(&backlog->changed);
    pthread_mutex_unlock(&backlog->lock);
}

void rk_backlog_notice(rk_backlog *backlog, const char *namespace_name, const char *ring) {
    int64_t now = rk_now_ms();
    rk_task task = {.noticed_ms = now, .due_ms = now};
    if (ring && ring[0] && rk_text_copy(task.ring.text, sizeof task.ring.text, ring) &&
        rk_text_copy(task.namespace_name.text, sizeof task.namespace_name.text, namespace_name)) {
        put(backlog, task, true);
    }
}

void rk_backlog_defer(rk_backlog *backlog, rk_task task, int64_t delay_ms) {
    task.due_ms = rk_now_ms() + delay_ms;
    put(backlog, task, false);
}

static rk_task *earliest(const rk_backlog *backlog) {
    rk_task *first = NULL;
    for (size_t i = 0; i < backlog->count; i++) {
        if (!first || backlog->tasks[i].due_ms < first->due_ms) {
            first = &backlog->tasks[i];
        }
    }
    return first;
}

bool rk_backlog_take(rk_backlog *backlog, rk_task *task) {
    bool taken = false;
    pthread_mutex_lock(&backlog->lock);
    while (!taken && !backlog->closed) {
        rk_task *first = earliest(backlog);
        if (!first) {
            pthread_cond_wait(&backlog->changed, &backlog->lock);
        } else if (first->due_ms > rk_now_ms()) {
            struct timespec due = {first->due_ms / 1000, first->due_ms % 1000 * 1000000};
            pthread_cond_clockwait(&backlog->changed, &backlog->lock, CLOCK_MONOTONIC, &due);
        } else {
            *task = *first;
            *first = backlog->tasks[--backlog->count];
            taken = true;
        }
    }
    pthread_mutex_unlock(&backlog->lock);
    return taken;
}

void rk_backlog_close(rk_backlog *backlog) {
    pthread_mutex_lock(&backlog->lock);
    backlog->closed = true;
    pthread_cond_broadcast(&backlog->changed);
    pthread_mutex_unlock(&backlog->lock);
}

bool rk_backlog_is_open(rk_backlog *backlog) {
    pthread_mutex_lock(&backlog->lock);
    bool open = !backlog->closed;
    pthread_mutex_unlock(&backlog->lock);
    return open;
}
