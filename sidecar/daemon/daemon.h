/* The sidecar. */
#pragma once

#include "config/settings.h"
#include "roster/store.h"

typedef struct {
    rk_settings settings;
    rk_identity identity;    /* the daemon draws the incarnation; a port of 0 means any */
    int index;               /* the slot that the pod would like, or RK_NO_SLOT */
    int http_port;           /* for metrics and the status page; 0 means any, and -1 none */
    const char *directory;   /* shared with the trainer, for the socket */
    const char *credentials; /* a directory */
    rk_store *store;
    bool in_cluster;             /* the store is a Ring */
    char job_name[RK_NAME_SIZE]; /* for people to read */
} rk_daemon_options;

/* Serves, past the job's end too, until a signal, and then exits the process with 0: at once for
 * SIGINT, and for a first SIGTERM, which is a notice, once the member has left. It returns only if
 * it cannot start. The socket appears last, and does not wait for the store. */
REKNIT_MUST_USE reknit_status rk_daemon_run(const rk_daemon_options *options, rk_error *error);
