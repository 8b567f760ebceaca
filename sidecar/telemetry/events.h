/* Reports what happens to the job: as a log line and, on Kubernetes, as an Event. All members see
 * the same things happen, so only the leader makes Events of them. Thread-safe, and it never waits
 * for the API server. */
#pragma once

#include "roster/store.h"

typedef struct rk_events rk_events;

REKNIT_MUST_USE reknit_status rk_events_start(rk_store *store, rk_events **events, rk_error *error);

void rk_events_set_leading(rk_events *events, bool leading);

/* As rk_log. If `events` is NULL it only logs. `event` must be a string constant. */
void rk_emit(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
             const char *format, ...) RK_PRINTF(5, 6);

/* For what only this member knows of: it becomes an Event even if another leads. */
void rk_emit_own(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) RK_PRINTF(5, 6);

/* Gives the last Events and log lines a moment to be written. */
void rk_events_flush(rk_events *events);
