/* A non-blocking NCCL communicator. Nothing here waits for a peer. Errors are UNAVAILABLE, and
 * after one it may only be aborted. Another thread may do that at any time, and calls on it then
 * give INTERRUPTED. */
#pragma once

#include <pthread.h>

#include "client/gpu/nvidia.h"
#include "shm/nccl_control.h"

typedef struct {
    const rk_nccl *nccl;
    pthread_mutex_t lock; /* NCCL lets only one thread at a time use a handle */
    ncclComm_t handle;    /* NULL if there is none */
    uint32_t size;
} rk_communicator;

/* Whether NCCL has the call. Its average of floats scales each input and then adds, where the host
 * adds and then divides, so the two may differ in their last bits. */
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

/* Ends its kernels, which leave rubbish in their outputs. A peer's kernel may then end too, with
 * rubbish and no error. Early in a start, NCCL leaks a few sockets and streams here. Does nothing
 * if there is none. */
REKNIT_MUST_USE reknit_status rk_communicator_abort(rk_communicator *communicator, rk_error *error);
