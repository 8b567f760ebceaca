/* The directory of a `reknit run`: credentials/, roster/, and worker-N/ for each worker. */
#pragma once

#include "base/text.h"
#include "cli/install.h"

typedef struct {
    char root[PATH_MAX]; /* absolute */
    char credentials[PATH_MAX];
    char roster[PATH_MAX];
    bool made_root;
    uint32_t made_parts;
} rk_workspace;

/* A NULL `directory` stands for a private temporary one. INVALID if it holds another job. A failure
 * leaves nothing behind. */
REKNIT_MUST_USE reknit_status rk_workspace_create(rk_workspace *workspace, const char *directory,
                                                  uint32_t workers, rk_error *error);

/* Removes what rk_workspace_create made, and nothing that was there before. */
void rk_workspace_remove(const rk_workspace *workspace);

/* Both the worker's pod name and the name of its directory. */
rk_short_text rk_worker_name(uint32_t id);
