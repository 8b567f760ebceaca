/* The work of reknit-exec: one trainer for each local rank, each restarted when the sidecar says.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char **command;
    uint32_t processes;
    int64_t notice_ms; /* that SIGTERM gives */
    bool is_delegate;  /* it stands for a launcher: see delegation.h */
} rk_launch;

/* Returns the exit code for the whole worker, once every trainer has ended for good. */
int rk_launcher_run(const rk_launch *launch);
