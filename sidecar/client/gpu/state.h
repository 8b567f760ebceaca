/* What the parts of gpu.h share. */
#pragma once

#include "client/completion.h"
#include "client/gpu/communicator.h"
#include "client/gpu/device.h"
#include "client/gpu/gpu.h"
#include "client/input_memory.h"

/* One call's buffers. It does not change while the call is in flight. */
typedef struct {
    rk_signature signature;
    CUdeviceptr send;
    size_t send_length;
    CUdeviceptr recv;
    size_t recv_length;
    /* If it is steered in a berth after 0: its group, and where `recv` lies in NCCL's result. */
    const reknit_group *among;
    size_t recv_offset;
    rk_pinned span;
    CUevent ready; /* its input is; made once for each slot of the queue */
} rk_passage;

/* A communicator, and the thread that aborts it. */
typedef struct {
    rk_gpu *gpu;
    rk_communicator communicator;
    uint64_t number; /* the sidecar's for it; 0 while there is neither */
    pthread_t watchdog;
    pthread_barrier_t on_watch; /* for the pump and a new watchdog */
    _Atomic bool doomed;
    reknit_status aborted; /* these two are the watchdog's, until it is joined */
    rk_error error;
} rk_berth;

struct rk_gpu {
    reknit_world *world;
    rk_device device;
    rk_nccl nccl;
    bool has_nccl;
    rk_passage passages[RK_QUEUE_SLOTS];

    pthread_t pump;
    bool has_pump;
    pthread_cond_t wanted; /* with the world's lock */
    _Atomic bool closing;

    /* The pump's own. */
    rk_berth berths[1 + RK_GROUP_COMMUNICATORS];
    uint64_t obeyed;       /* the serial of the last order that it took up */
    uint64_t in_scratch;   /* that of the order whose whole result is there, or 0 */
    reknit_ticket told;    /* waiters have been woken for the calls up to it */
    int64_t idle_since_us; /* since anything happened */
};

/* The thread's function. */
void *rk_pump_run(void *argument);

/* This process has lost its place, or is closing the world. Any thread may ask, without the lock.
 */
bool rk_gpu_is_over(const rk_gpu *gpu);

/* The rest are for the pump, without the lock. */

/* Sleeps a little, and the longer the less has happened. INTERRUPTED if it is over. */
REKNIT_MUST_USE reknit_status rk_pump_rest(rk_gpu *gpu);

/* Waits for the copies on the `work` stream, which need no peer. */
REKNIT_MUST_USE reknit_status rk_pump_drain(rk_gpu *gpu, rk_error *error);

/* False unless there is a new order for that call. */
bool rk_orders_take(rk_gpu *gpu, uint64_t call, rk_command *command);

/* Carries it out, and answers. It leaves the `work` stream idle. An error is CUDA's, and final. */
REKNIT_MUST_USE reknit_status rk_orders_obey(rk_gpu *gpu, const rk_command *command,
                                             rk_error *error);

/* For a communicator that has just been started, if only to fail. Here and below, an error is
 * SYSTEM, and final. */
REKNIT_MUST_USE reknit_status rk_watchdog_start(rk_berth *berth, uint64_t number, rk_error *error);

/* Has the berth's communicator aborted, if there is one, and waits for that. */
REKNIT_MUST_USE reknit_status rk_watchdog_abort(rk_berth *berth, rk_error *error);

/* Likewise for those that the sidecar has discarded, or for `all`. */
REKNIT_MUST_USE reknit_status rk_watchdogs_reap(rk_gpu *gpu, bool all, rk_error *error);
