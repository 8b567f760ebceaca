/* The Rings that wait to be reconciled, each at most once. Thread-safe. */
#pragma once

#include "ring.h"

typedef struct {
    rk_name namespace_name;
    rk_name ring;
    int64_t noticed_ms; /* when there last was cause to look */
    int64_t due_ms;
    unsigned failures; /* in a row */
} rk_task;

typedef struct rk_backlog rk_backlog;

rk_backlog *rk_backlog_new(void);
void rk_backlog_free(rk_backlog *backlog);

/* Makes the Ring due at once. Ignores a `ring` that is NULL, or too long to be one of ours. */
void rk_backlog_notice(rk_backlog *backlog, const char *namespace_name, const char *ring);

/* Puts a task back, unless its Ring has been noticed since it was taken. */
void rk_backlog_defer(rk_backlog *backlog, rk_task task, int64_t delay_ms);

/* Waits for the task that is due first. Returns false once the backlog is closed. */
REKNIT_MUST_USE bool rk_backlog_take(rk_backlog *backlog, rk_task *task);

void rk_backlog_close(rk_backlog *backlog);
bool rk_backlog_is_open(rk_backlog *backlog);
