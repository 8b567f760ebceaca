#include "controller/workqueue.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"

struct rk_workqueue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    rk_task *tasks;
    size_t count;
    size_t capacity;
    bool closed;
};

rk_workqueue *rk_workqueue_new(void) {
    rk_workqueue *queue = rk_allocate(1, sizeof *queue);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->changed, NULL);
    return queue;
}

void rk_workqueue_free(rk_workqueue *queue) {
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->lock);
    free(queue->tasks);
    free(queue);
}

static bool same_ring(const rk_task *a, const rk_task *b) {
    return strcmp(a->ring.text, b->ring.text) == 0 &&
           strcmp(a->namespace_name.text, b->namespace_name.text) == 0;
}

typedef enum {
    KEEP_QUEUED, /* a task that is queued already stays as it is */
    HASTEN,      /* it becomes due no later than the new one */
    REPLACE
} put_mode;

static void put(rk_workqueue *queue, rk_task task, put_mode mode) {
    pthread_mutex_lock(&queue->lock);
    size_t i = 0;
    while (i < queue->count && !same_ring(&queue->tasks[i], &task)) {
        i++;
    }
    if (i == queue->count) {
        queue->tasks = rk_grow(queue->tasks, &queue->capacity, ++queue->count, sizeof task);
        queue->tasks[i] = task;
    } else if (mode != KEEP_QUEUED) {
        /* A busy Ring keeps its place in the line. */
        task.due_ms = RK_MIN(task.due_ms, queue->tasks[i].due_ms);
        task.added_ms = mode == HASTEN ? queue->tasks[i].added_ms : task.added_ms;
        queue->tasks[i] = task;
    }
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

static void put_now(rk_workqueue *queue, const char *namespace_name, const char *ring,
                    put_mode mode) {
    int64_t now = rk_now_ms();
    rk_task task = {.added_ms = now, .due_ms = now};
    if (ring[0] && rk_text_copy(task.ring.text, sizeof task.ring.text, ring) &&
        rk_text_copy(task.namespace_name.text, sizeof task.namespace_name.text, namespace_name)) {
        put(queue, task, mode);
    }
}

void rk_workqueue_add(rk_workqueue *queue, const char *namespace_name, const char *ring) {
    put_now(queue, namespace_name, ring, REPLACE);
}

void rk_workqueue_wake(rk_workqueue *queue, const char *namespace_name, const char *ring) {
    put_now(queue, namespace_name, ring, HASTEN);
}

void rk_workqueue_retry(rk_workqueue *queue, rk_task task, int64_t delay_ms) {
    task.due_ms = rk_now_ms() + delay_ms;
    put(queue, task, KEEP_QUEUED);
}

static rk_task *earliest(const rk_workqueue *queue) {
    rk_task *first = NULL;
    for (size_t i = 0; i < queue->count; i++) {
        if (!first || queue->tasks[i].due_ms < first->due_ms) {
            first = &queue->tasks[i];
        }
    }
    return first;
}

bool rk_workqueue_take(rk_workqueue *queue, rk_task *task) {
    bool taken = false;
    pthread_mutex_lock(&queue->lock);
    while (!taken && !queue->closed) {
        rk_task *first = earliest(queue);
        if (!first) {
            pthread_cond_wait(&queue->changed, &queue->lock);
        } else if (first->due_ms > rk_now_ms()) {
            struct timespec due = {first->due_ms / 1000, first->due_ms % 1000 * 1000000};
            pthread_cond_clockwait(&queue->changed, &queue->lock, CLOCK_MONOTONIC, &due);
        } else {
            *task = *first;
            *first = queue->tasks[--queue->count];
            taken = true;
        }
    }
    pthread_mutex_unlock(&queue->lock);
    return taken;
}

void rk_workqueue_close(rk_workqueue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->closed = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

bool rk_workqueue_is_open(rk_workqueue *queue) {
    pthread_mutex_lock(&queue->lock);
    bool open = !queue->closed;
    pthread_mutex_unlock(&queue->lock);
    return open;
}
