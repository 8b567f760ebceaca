/* The operator's metrics. Thread-safe. Anybody may read them, so they name no object. */
#pragma once

#include "kube/watch.h"

/* `reply` is what rk_admit gave, or NULL for a body that it was not given. */
void rk_metrics_note_admission(const cJSON *reply, int64_t microseconds);
/* A review that was turned away unread, for want of the right client certificate. */
void rk_metrics_note_unauthenticated(void);
void rk_metrics_note_reconcile(reknit_status status, int64_t microseconds);
void rk_metrics_note_watch_failure(void);
void rk_metrics_note_certificate(int64_t expiry);

/* As a watch reports them. */
void rk_metrics_note_rings(const cJSON *list);
void rk_metrics_note_ring(rk_kube_change change, const cJSON *ring);

void rk_metrics_describe_operator(rk_buffer *text);

/* Serves them on all addresses until the process ends. A failure is only logged. */
void rk_metrics_serve(uint16_t port);
