/* Aborts communicators, and needs no call of CUDA's for that, nor the world's lock.
 *
 * While a kernel hangs on a dead peer, a thread of the user's may wait for the GPU, in cudaFree
 * say, and hold a lock that the progress thread needs to poll its stream. Only an abort ends that.
 * Each communicator has a thread of its own, as one abort may wait for another's kernel, or for a
 * neighbour's abort. An error here is SYSTEM, and final. */
#pragma once

#include "client/gpu/state.h"

enum {
    /* An abort that takes longer ends the process, unless the job has finished. */
    RK_ABORT_TIMEOUT_S = 30
};

/* For a communicator that has just been started, if only to fail. */
REKNIT_MUST_USE reknit_status rk_watchdog_start(rk_watched_comm *comm, uint64_t number,
                                                rk_error *error);

/* Has the communicator aborted, if there is one, and waits for that. */
REKNIT_MUST_USE reknit_status rk_watchdog_abort(rk_watched_comm *comm, rk_error *error);

/* Likewise for those that the sidecar has discarded, or for `all`. */
REKNIT_MUST_USE reknit_status rk_watchdogs_reap(rk_gpu *gpu, bool all, rk_error *error);
