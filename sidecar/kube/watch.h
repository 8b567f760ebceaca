/* Lists a collection of the Kubernetes API, and follows its changes. */
#pragma once

#include "kube/client.h"

typedef struct {
    const char *path;   /* of a collection, with no query */
    const char *labels; /* a label selector, not escaped, or NULL */
    const char *fields; /* a field selector, not escaped, or NULL */
    bool metadata_only; /* objects come with nothing but their metadata */

    /* Optional, and ends with NULL: all that is read of an object, as paths such as "spec.taints"
     * with one dot. A listing drops the rest page by page, which bounds its memory. */
    const char *const *keep;
} rk_kube_query;

/* Gives a JSON array of all the objects as they were at one moment after this call, for the caller
 * to delete. The objects may lack `kind` and `apiVersion`. */
REKNIT_MUST_USE reknit_status rk_kube_list(rk_kube *kube, const rk_kube_query *query,
                                           cJSON **objects, rk_error *error);

typedef enum {
    RK_KUBE_ADDED,
    RK_KUBE_MODIFIED,
    RK_KUBE_DELETED /* or no longer selected */
} rk_kube_change;

/* The callbacks run on the watching thread and must not use its client. The JSON is valid only
 * during the call. */
typedef struct {
    /* The array of all objects, which replaces what was known. It comes first, and again whenever
     * changes may have been missed. */
    void (*listed)(void *context, const cJSON *objects);
    void (*changed)(void *context, rk_kube_change change, const cJSON *object);

    /* May be NULL. For the log only: the watch waits and tries again. */
    void (*failed)(void *context, const rk_error *error);

    /* Asked about five times a second. */
    bool (*keep_going)(void *context);
    void *context;

    /* The longest that a connection is used, which bounds how long a dead one can go unnoticed.
     * 0 stands for 50. */
    int renew_seconds;
} rk_kube_watcher;

/* Returns only when told to stop. */
void rk_kube_watch(rk_kube *kube, const rk_kube_query *query, const rk_kube_watcher *watcher);
