/* How a sidecar controls NCCL in its trainer. It is a part of the queue.
 *
 * A call by NCCL is published like any other, but its input is still on the device. Its `local`
 * span, which begins where its input does, has room for the result. Unless the journal answers the
 * call, the sidecar issues commands for it, one at a time, and the trainer answers each.
 *
 * If all workers have NCCL for certain, only local rank 0 need give the world's call a span.
 *
 * A resident call has no span. The trainer answers its RUN only if NCCL fails. Until the command is
 * withdrawn, it also runs the resident calls that follow, and counts those that have ended.
 *
 * A process keeps its communicators in a table. Index 0 is the world's, and the others are groups'.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/slot_set.h"

enum {
    RK_NCCL_ID_SIZE = 128,
    RK_NCCL_REASON_SIZE = 512,
    RK_GROUP_COMMUNICATORS = 32
};

typedef enum {
    RK_NOT_BY_NCCL,
    RK_BY_NCCL,
    /* Its input is in its span too, as it is queued behind calls that may be waiting for it. */
    RK_BY_NCCL_OR_STAGED,
} rk_nccl_mode;

typedef enum {
    RK_COMMAND_MAKE_ID, /* for a new communicator */
    RK_COMMAND_RUN,     /* the call by NCCL, and copy the whole result to `local`; at index 0,
                           only local rank 0 copies */
    RK_COMMAND_STAGE,   /* copy the input to its span, as the call is to go by TCP */
} rk_command_kind;

typedef struct {
    uint32_t kind;
    uint32_t comm_index;   /* which of the process's communicators */
    uint64_t call;         /* its number in the queue */
    uint64_t communicator; /* if this is not the number of the present one, make it from `id` */
    uint8_t id[RK_NCCL_ID_SIZE];
    rk_slot_set slots; /* whose ranks make up communicator 0, in order */
} rk_command;

typedef struct {
    /* Written by the sidecar. `issued` is the command's serial. Any change to it is the abort flag,
     * and it is 0 while there is no command, or one is being written. */
    alignas(64) _Atomic uint64_t issued;
    uint64_t kept; /* the last command whose result became the journal's */
    rk_command command;
    /* By index: the communicators up to this number are to be aborted. */
    _Atomic uint64_t discarded[1 + RK_GROUP_COMMUNICATORS];

    /* Written by the trainer. */
    alignas(64) _Atomic uint64_t answered; /* the serial of the last command that it carried out */
    /* For resident calls. The first is the serial of the command that the others are counted under:
     * the calls of the queue that have ended well, and those that the trainer waits for. */
    _Atomic uint64_t running;
    _Atomic uint64_t finished;
    _Atomic uint64_t awaited;
    uint32_t failed;     /* not 0: NCCL failed, for `reason` */
    uint32_t lacks_nccl; /* likewise; written before the first call by NCCL */
    /* Hashes of the order in which its newest communicator adds, and of that in which the same
     * ranks' last one did. Each is 0 if it is unknown. */
    uint64_t sum_order;
    uint64_t earlier_sum_order;
    uint8_t id[RK_NCCL_ID_SIZE];
    char reason[RK_NCCL_REASON_SIZE];
} rk_nccl_control;

static inline bool rk_call_can_use_nccl(unsigned kind) {
    return kind == RK_CALL_ALLREDUCE || kind == RK_CALL_BROADCAST || kind == RK_CALL_ALLGATHER ||
           kind == RK_CALL_REDUCE_SCATTER;
}

/* The bytes that NCCL makes among so many ranks. A reduce-scatter runs as an allreduce. */
static inline uint64_t rk_nccl_result_length(const rk_signature *signature, uint32_t ranks) {
    uint64_t one = signature->count * rk_type_size(signature->type);
    return signature->kind == RK_CALL_ALLGATHER ? one * ranks : one;
}
