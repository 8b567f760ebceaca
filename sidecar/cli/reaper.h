/* A process that cleans up if `reknit run` is killed. The kernel would end only our children, and
 * not the processes that a trainer started. */
#pragma once

#include <sys/types.h>

#include "cli/workspace.h"

typedef struct {
    volatile pid_t *groups; /* shared with the reaper: each worker's process group, or 0 */
    uint32_t count;
    pid_t pid;
    int parent_pipe;
} rk_reaper;

REKNIT_MUST_USE reknit_status rk_reaper_start(rk_reaper *reaper, uint32_t count,
                                              const rk_workspace *workspace, rk_error *error);

/* The caller does the cleaning up. */
void rk_reaper_stop(rk_reaper *reaper);
