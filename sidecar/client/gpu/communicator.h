/* A non-blocking NCCL communicator. Nothing here waits for a peer. Errors are UNAVAILABLE, and
 * after one it may only be aborted. Another thread may do that once it has closed it, and calls on
 * it then give INTERRUPTED. */
#pragma once

#include <pthread.h>

#include "client/gpu/nvidia.h"
#include "shm/nccl_control.h"

typedef struct {
    const rk_nccl *nccl;
    pthread_mutex_t lock; /* NCCL lets only one thread at a time use a handle */
    ncclComm_t handle;    /* NULL if there is none */
    bool in_progress;     /* a start or a launch is */
    bool closed;
} rk_communicator;

/* Whether NCCL has the call, with the meaning that Reknit gives it. */
bool rk_communicator_carries(const rk_signature *signature);

REKNIT_MUST_USE reknit_status rk_communicator_make_id(const rk_nccl *nccl,
                                                      uint8_t id[RK_NCCL_ID_SIZE], rk_error *error);

/* After each of these two, poll until it is ready before anything else uses it or the stream.
 * `rank` and `root` count among its ranks. No other thread may know it yet when it is started. */
REKNIT_MUST_USE reknit_status rk_communicator_start(rk_communicator *communicator,
                                                    const uint8_t id[RK_NCCL_ID_SIZE],
                                                    uint32_t size, uint32_t rank, rk_error *error);
REKNIT_MUST_USE reknit_status rk_communicator_launch(rk_communicator *communicator,
                                                     const rk_signature *signature, uint32_t root,
                                                     const void *send, void *recv, CUstream stream,
                                                     rk_error *error);

REKNIT_MUST_USE reknit_status rk_communicator_poll(rk_communicator *communicator, bool *ready,
                                                   rk_error *error);

/* Refuses further launches. False while a start or a launch is in progress, and only the thread
 * that began it may then abort: NCCL keeps that work in the thread's own storage, and before 2.19
 * another's abort would free the communicator under it. */
bool rk_communicator_close(rk_communicator *communicator);

/* Ends its kernels, which leave rubbish in their outputs. Does nothing if there is none. */
REKNIT_MUST_USE reknit_status rk_communicator_abort(rk_communicator *communicator, rk_error *error);
