/* Carries out the sidecar's commands for a call by NCCL. */
#pragma once

#include "client/gpu/state.h"

/* False unless there is a new command for that call. */
bool rk_nccl_command_take(rk_gpu *gpu, uint64_t call, rk_command *command);

/* Carries it out, and answers. It leaves the `work` stream idle, but it only begins a resident
 * call. An error is CUDA's, and final. */
REKNIT_MUST_USE reknit_status rk_nccl_command_run(rk_gpu *gpu, const rk_command *command,
                                                  rk_error *error);

/* Goes on with resident calls. It takes the world's lock, and releases it meanwhile. */
REKNIT_MUST_USE reknit_status rk_nccl_command_continue(rk_gpu *gpu, bool *moved, rk_error *error);

/* For a call that was answered with no command. Takes the device memory that running it would. */
REKNIT_MUST_USE reknit_status rk_nccl_reserve_for_replayed(rk_gpu *gpu, const rk_device_call *call,
                                                           rk_error *error);
