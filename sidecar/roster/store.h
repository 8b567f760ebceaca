/* Where a job's roster is kept: a Ring in Kubernetes, or a directory on one machine.
 *
 * Every operation blocks, for a bounded time but for watch_pods. Three threads may use a store at
 * once: one reads and writes, one watches pods, and one records events. */
#pragma once

#include "base/log.h"
#include "protocol/roster.h"

typedef struct rk_store rk_store;

/* Receives all the job's pods that exist and have not ended, sorted by UID. Calls never overlap,
 * but may come from a thread of the store's own. */
typedef void rk_pods_handler(void *context, const rk_pod *pods, size_t count);

/* Asked several times a second. */
typedef bool rk_keep_going(void *context);

struct rk_store {
    /* Reads the newest roster, never a cached one, into one that is at least {0}. FAILED is final:
     * the store now belongs to another job, or has a format that this release does not know. Any
     * other failure may pass, as when the Ring or the right to read it does not exist yet. */
    REKNIT_MUST_USE reknit_status (*read)(rk_store *store, rk_roster *roster, rk_error *error);

    /* Writes if the store still has roster->version, and then updates that. MISMATCH if another
     * write came first. After any other failure, the write may or may not have happened. */
    REKNIT_MUST_USE reknit_status (*write)(rk_store *store, rk_roster *roster, rk_error *error);

    /* Reports the pods, from a listing made after this call, and again when they or their
     * notices change, until told to stop. It outlasts every failure, and never reports a partial or
     * an older list. */
    void (*watch_pods)(rk_store *store, rk_pods_handler *handler, rk_keep_going *keep_going,
                       void *context);

    /* Best effort. NULL for a store that has no place for events. */
    void (*record_event)(rk_store *store, rk_log_level level, const char *event,
                         const char *sentence);

    void (*close)(rk_store *store);
};

/* Makes no request. The API's address comes from KUBERNETES_SERVICE_HOST and _PORT. `account` is a
 * directory with the files `token`, `ca.crt` and `namespace`. The job's pods are those with the
 * label reknit.dev/ring=`ring`. */
REKNIT_MUST_USE reknit_status rk_store_open_ring(const char *account, const char *ring,
                                                 rk_store **store, rk_error *error);

/* The roster is `directory`/roster.json, in the format of roster/codec.h. The caller makes the
 * directory: while it is missing, operations fail as they do in an outage. `pod_uid` counts as a
 * pod until this process closes the store or ends; a process that only reads passes NULL. */
REKNIT_MUST_USE reknit_status rk_store_open_directory(const char *directory, const char *pod_uid,
                                                      rk_store **store, rk_error *error);
