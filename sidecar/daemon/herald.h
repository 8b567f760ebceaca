/* Announces what happens to the job: in the log and, while this member leads, as events in the
 * store. Thread-safe, and it never waits for the store. */
#pragma once

#include "roster/store.h"

typedef struct rk_herald rk_herald;

REKNIT_MUST_USE reknit_status rk_herald_start(rk_store *store, rk_herald **herald, rk_error *error);

void rk_herald_set_leading(rk_herald *herald, bool leading);

/* As rk_log. With a NULL herald it only logs. `event` must outlive the call. */
void rk_announce(rk_herald *herald, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) RK_PRINTF(5, 6);

/* For what only this member knows of: it is recorded even if another leads. */
void rk_announce_own(rk_herald *herald, rk_log_level level, const char *event,
                     const rk_field *fields, const char *format, ...) RK_PRINTF(5, 6);

/* Gives the last events a moment to be recorded. */
void rk_herald_flush(rk_herald *herald);
