/* A client of the Kubernetes API. It keeps its connection between requests, reads its token anew
 * for each, and ignores proxy variables. One thread at a time may use a client, and the process
 * must ignore SIGPIPE. */
#pragma once

#include "base/json.h"

#define RK_KUBE_ACCOUNT "/var/run/secrets/kubernetes.io/serviceaccount"

#define RK_KUBE_MERGE_PATCH "application/merge-patch+json"

enum {
    RK_HTTP_UNAUTHORIZED = 401,
    RK_HTTP_FORBIDDEN = 403,
    RK_HTTP_NOT_FOUND = 404,
    RK_HTTP_CONFLICT = 409,
    RK_HTTP_GONE = 410,
    RK_HTTP_TOO_MANY_REQUESTS = 429,
};

enum {
    RK_KUBE_TIMEOUT_MS = 5000,
    RK_KUBE_MAX_REPLY = 64 << 20,
};

typedef struct rk_kube rk_kube;

/* Makes no request. The address comes from KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT.
 * `account` is a directory with the files `token`, `ca.crt` and `namespace`. Open the first client
 * before any other thread uses libcurl. */
REKNIT_MUST_USE reknit_status rk_kube_open(const char *account, rk_kube **kube, rk_error *error);

/* Accepts NULL. */
void rk_kube_close(rk_kube *kube);

/* The account's own. */
const char *rk_kube_namespace(const rk_kube *kube);

typedef struct {
    const char *method;       /* NULL: GET */
    const char *path;         /* from the first slash, with any query, and escaped */
    const cJSON *body;        /* or NULL */
    const char *content_type; /* NULL: application/json */
    const char *accept;       /* NULL: application/json */
    int64_t timeout_ms;       /* 0: RK_KUBE_TIMEOUT_MS */

    /* Optional. Asked about five times a second; false abandons the request. */
    bool (*keep_going)(void *context);

    /* Optional. Takes a 2xx reply as it arrives, one JSON value to a line, and the reply then has
     * no body. The value is NULL if the line is not JSON. False ends the request, with OK. */
    bool (*receive)(void *context, const cJSON *value);
    void *context;
} rk_kube_request;

typedef struct {
    int code;               /* the HTTP status; 0 if no whole reply came */
    cJSON *body;            /* the caller's to delete; NULL after any failure */
    int64_t retry_after_ms; /* how long the server asks to be left alone, or 0 */
} rk_kube_reply;

/* OK means a 2xx reply with a JSON body. A 409 is MISMATCH and any other failure is SYSTEM, with
 * the server's own message in `error`. A reply of 429 is waited out and the request repeated, if
 * that fits in its timeout. After a failure with code 0 or 5xx, a change may have been made; so
 * too after a 409 that is SYSTEM, which answered a request that was sent twice. */
REKNIT_MUST_USE reknit_status rk_kube_send(rk_kube *kube, const rk_kube_request *request,
                                           rk_kube_reply *reply, rk_error *error);

/* Appends `text` as one segment of a path, or one value in a query. */
void rk_kube_put_escaped(rk_buffer *path, const char *text);

/* Appends API/namespaces/NAMESPACE/RESOURCE/NAME, where `api` is "/api/v1" or such as
 * "/apis/batch/v1". `namespace_name` and `name` are escaped, and either may be NULL. */
void rk_kube_put_path(rk_buffer *path, const char *api, const char *namespace_name,
                      const char *resource, const char *name);
