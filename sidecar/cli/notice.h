/* Tells the sidecar that its pod is about to end. */
#pragma once

#include <signal.h>

#include "base/status.h"

/* Has reknit-exec pass SIGTERM to its trainer now. A second SIGTERM would too, but two that are
 * sent together may arrive as one. */
#define RK_SIGNAL_TIME_UP SIGALRM

/* `name` is what an error calls the text. */
REKNIT_MUST_USE reknit_status rk_notice_parse_period(const char *name, const char *text,
                                                     int64_t *period_ms, rk_error *error);

/* The length of the notice that SIGTERM gives: $REKNIT_NOTICE_MS, or else the default. */
REKNIT_MUST_USE reknit_status rk_notice_period(int64_t *period_ms, rk_error *error);

/* The caller closes `channel`, which turns readable once the pod may end. */
REKNIT_MUST_USE reknit_status rk_notice_send(const char *source, int64_t period_ms, int *channel,
                                             rk_error *error);
