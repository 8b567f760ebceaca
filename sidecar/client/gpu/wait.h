/* How the progress thread waits. It polls, as a blocking call of the driver could not be left. */
#pragma once

#include "client/gpu/state.h"

/* Any thread may ask these two. The second is also true once the process has lost its place. */
bool rk_gpu_is_stopping(const rk_gpu *gpu);
bool rk_gpu_is_over(const rk_gpu *gpu);

/* Sleeps a little, and the longer the less has happened. INTERRUPTED if it is over. */
REKNIT_MUST_USE reknit_status rk_gpu_back_off(const rk_gpu *gpu);

/* The same with the world's lock, which it releases meanwhile. A new call ends the sleep. */
REKNIT_MUST_USE reknit_status rk_gpu_back_off_until_wanted(rk_gpu *gpu);

/* Whether the sidecar has withdrawn the command that was taken up last; and a wait until it has, or
 * until it is over. */
bool rk_gpu_is_withdrawn(const rk_gpu *gpu);
void rk_gpu_await_withdrawal(const rk_gpu *gpu);

/* Waits for a stream that holds only copies, which need no peer. */
REKNIT_MUST_USE reknit_status rk_gpu_drain(rk_gpu *gpu, CUstream stream, rk_error *error);

/* The only waits that depend on other ranks: until NCCL has finished a start or a launch, and until
 * the `work` stream is idle too. INTERRUPTED if the sidecar withdraws its command, as it also does
 * at its deadline. */
REKNIT_MUST_USE reknit_status rk_gpu_await_launch(const rk_gpu *gpu, rk_communicator *communicator,
                                                  rk_error *error);
REKNIT_MUST_USE reknit_status rk_gpu_await_kernel(const rk_gpu *gpu, rk_communicator *communicator,
                                                  rk_error *error);
