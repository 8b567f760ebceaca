/* What stands in for a pod under `reknit run`: a process group that a sidecar leads, with
 * reknit-exec and the trainer in it. */
#pragma once

#include "cli/reaper.h"
#include "config/settings.h"
#include "protocol/roster.h"

typedef struct {
    rk_settings settings;
    uint32_t spares;
    char **command;
    int64_t notice_ms; /* that SIGTERM to reknit-exec gives */
    rk_installation installation;
    rk_workspace workspace;
    rk_reaper reaper;
} rk_local_job;

typedef struct {
    uint32_t id;
    char directory[PATH_MAX];
    char pod_uid[RK_UID_SIZE];
    pid_t group;    /* 0 while the worker is down */
    pid_t sidecar;  /* 0 once reaped */
    pid_t launcher; /* reknit-exec; 0 once reaped */
} rk_worker;

/* Starts the worker again, with a new pod UID. */
REKNIT_MUST_USE reknit_status rk_worker_start(rk_worker *worker, const rk_local_job *job,
                                              rk_error *error);

/* Kills the whole group, if there is one, and waits until it is gone. */
void rk_worker_kill(rk_worker *worker, const rk_local_job *job);
