/* Announces what happens to the job: in the log and, while this member leads, as events in the
 * store. Thread-safe, and it never waits for the store. */
#pragma once

#include "roster/store.h"

typedef struct rk_events rk_events;

REKNIT_MUST_USE reknit_status rk_events_start(rk_store *store, rk_events **events, rk_error *error);

void rk_events_set_leading(rk_events *events, bool leading);

/* As rk_log. With a NULL herald it only logs. `event` must outlive the call. */
void rk_emit(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
             const char *format, ...) RK_PRINTF(5, 6);

/* For what only this member knows of: it is recorded even if another leads. */
void rk_emit_own(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) RK_PRINTF(5, 6);

/* Gives the last events a moment to be recorded. */
void rk_events_flush(rk_events *events);
