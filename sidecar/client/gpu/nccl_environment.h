/* What NCCL needs of the process around it: its variables, and room in /dev/shm. */
#pragma once

#include "base/text.h"

/* Keeps sums out of switches, unless the user has asked for them. Their bits would change with a
 * new communicator, and their set-up cannot be aborted. */
REKNIT_MUST_USE reknit_status rk_nccl_set_defaults(rk_error *error);

/* INVALID for a variable with which a loss could not be recovered. */
REKNIT_MUST_USE reknit_status rk_nccl_check_variables(rk_error *error);

/* UNAVAILABLE unless there is room for one more communicator. */
REKNIT_MUST_USE reknit_status rk_nccl_check_shared_memory(rk_error *error);

/* What decides the order of NCCL's sums, and so must be equal on all ranks. Either may be empty. */
typedef struct {
    rk_short_text version;
    char settings[512];
} rk_nccl_fingerprint;

rk_nccl_fingerprint rk_nccl_take_fingerprint(void);
