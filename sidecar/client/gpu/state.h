/* What the parts of gpu.h share. Unless it says otherwise, a function that takes an rk_gpu is for
 * the progress thread, without the world's lock. */
#pragma once

#include "client/completion.h"
#include "client/gpu/communicator.h"
#include "client/gpu/device.h"
#include "client/gpu/gpu.h"
#include "client/input_memory.h"

/* One call's buffers. It does not change while the call is in flight. */
typedef struct {
    rk_signature signature;
    rk_nccl_mode nccl_mode;
    bool resident;
    CUdeviceptr send;
    size_t send_length;
    CUdeviceptr recv;
    size_t recv_length;
    /* Unless it uses communicator 0: its group, and where `recv` lies in NCCL's result. */
    const reknit_group *group;
    size_t recv_offset;
    rk_pinned span;   /* it may have no pins, or no bytes; see submit.c */
    CUevent ready;    /* its input is; made once for each slot of the queue */
    CUevent done;     /* likewise, for a resident call's kernel */
    bool is_borrowed; /* a resident call's result, as it is replayed */
} rk_device_call;

/* The resident calls on one communicator. The counts are of the queue's calls. */
typedef struct {
    uint64_t communicator;
    uint64_t serial; /* of the command that lets them be launched, or 0 */
    uint64_t launched;
    uint64_t finished;
    bool is_launching; /* NCCL has taken the next, and has yet to queue its kernel */
    bool failed;
    rk_error failure;
} rk_resident_run;

/* A communicator, and the thread that aborts it. */
typedef struct {
    rk_gpu *gpu;
    rk_communicator communicator;
    uint64_t number; /* the sidecar's for it; 0 while there is neither */
    pthread_t watchdog;
    pthread_barrier_t watching; /* for the progress thread and a new watchdog */
    _Atomic bool abort_requested;
    reknit_status aborted; /* these two are the watchdog's, until it is joined */
    rk_error error;
} rk_watched_comm;

struct rk_gpu {
    reknit_world *world;
    rk_device device;
    rk_nccl nccl;
    bool has_nccl;
    rk_device_call device_calls[RK_QUEUE_SLOTS];

    pthread_t progress_thread;
    pthread_mutex_t join_lock;
    bool has_thread;       /* with join_lock */
    bool overdue;          /* likewise: a join has timed out */
    pthread_cond_t wanted; /* with the world's lock */
    _Atomic bool stopping;

    /* With the world's lock. */
    uint64_t segments; /* since host memory was last trimmed */
    unsigned trims;    /* that have released any */

    /* The progress thread's own. */
    rk_watched_comm comms[1 + RK_GROUP_COMMUNICATORS];
    struct rk_group_record *records;
    rk_resident_run resident;
    uint64_t command_serial;  /* of the last command that it took up */
    reknit_ticket commanded;  /* the call that this command was for */
    uint64_t in_scratch;      /* the serial of the command whose whole result is there, or 0 */
    uint8_t *unpinned_result; /* from the journal, on its way to the device */
    reknit_ticket announced;  /* waiters have been woken for the calls up to it */
    bool is_awaited;          /* the user waits for the oldest call */
    int64_t idle_since_us;    /* since anything happened */
};

static inline rk_nccl_control *rk_gpu_nccl_control(const rk_gpu *gpu) {
    return &gpu->world->calls.queue->nccl_control;
}
