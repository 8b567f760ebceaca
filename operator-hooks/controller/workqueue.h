/* The Rings that wait to be reconciled, each at most once. Thread-safe. */
#pragma once

#include "common/ring.h"

typedef struct {
    rk_name namespace_name;
    rk_name ring;
    int64_t added_ms; /* when there last was cause to look */
    int64_t due_ms;
    unsigned failures; /* in a row */
} rk_task;

typedef struct rk_workqueue rk_workqueue;

rk_workqueue *rk_workqueue_new(void);
void rk_workqueue_free(rk_workqueue *queue);

/* Makes the Ring due at once. Ignores a `ring` that is empty, or too long to be one of ours. */
void rk_workqueue_add(rk_workqueue *queue, const char *namespace_name, const char *ring);

/* The same, but a task that is queued keeps its `added_ms`. */
void rk_workqueue_wake(rk_workqueue *queue, const char *namespace_name, const char *ring);

/* Puts a task back, unless its Ring has been added again since it was taken. */
void rk_workqueue_retry(rk_workqueue *queue, rk_task task, int64_t delay_ms);

/* Waits for the task that is due first. Returns false once the queue is closed. */
REKNIT_MUST_USE bool rk_workqueue_take(rk_workqueue *queue, rk_task *task);

void rk_workqueue_close(rk_workqueue *queue);
bool rk_workqueue_is_open(rk_workqueue *queue);
