/* One HTTPS exchange with the API server. Private to kube/. */
#pragma once

#include "kube/client.h"

typedef struct rk_http rk_http;

/* `origin` is "https://HOST:PORT". Only the authorities in `ca_file` are trusted. */
REKNIT_MUST_USE reknit_status rk_http_open(const char *origin, const char *ca_file, rk_http **http,
                                           rk_error *error);
void rk_http_close(rk_http *http);

typedef struct {
    int code;
    rk_buffer body; /* the caller's to free, even after a failure */
    int64_t retry_after_ms;
    bool resent; /* a kept connection broke, and the request went out again on a new one */
} rk_http_reply;

bool rk_http_succeeded(int code);

/* OK for a whole reply with any code. `timeout_ms` stands in for the request's own. */
REKNIT_MUST_USE reknit_status rk_http_exchange(rk_http *http, const rk_kube_request *request,
                                               const char *token, int64_t timeout_ms,
                                               rk_http_reply *reply, rk_error *error);
