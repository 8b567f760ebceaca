/* Runs resident calls, whose results NCCL writes straight to their `recv`.
 *
 * The sidecar's command for the oldest one also covers those that follow it. Each is launched as
 * soon as it is made, behind its input's event, and nothing here waits. */
#pragma once

#include "client/gpu/state.h"

/* For a RUN command, once its communicator is there. */
REKNIT_MUST_USE reknit_status rk_resident_begin(rk_gpu *gpu, const rk_command *command,
                                                rk_error *error);

/* Takes the world's lock, which it releases meanwhile. Launches what it can, and tells the sidecar
 * how far the calls have got. UNAVAILABLE if NCCL has failed, once for each command. */
REKNIT_MUST_USE reknit_status rk_resident_advance(rk_gpu *gpu, bool *moved, rk_error *error);

/* Whether this process holds the result of a call that the sidecar has answered. */
bool rk_resident_has_result(const rk_gpu *gpu, uint64_t call);
