/* What this process keeps for a group from one of its communicators to the next. */
#pragma once

#include "client/gpu/state.h"

typedef struct rk_group_record {
    const reknit_group *group; /* NULL for communicator 0 */
    CUdeviceptr reserve;       /* device memory that is held for its first communicator, or 0 */
    uint64_t sum_order;        /* of its latest communicator, or 0 */
    rk_slot_set slots;         /* which made up that one */
    struct rk_group_record *next;
} rk_group_record;

/* For a call that is replayed. The first process made its communicator at this call, and this one
 * will only when it has caught up. A framework's cache may have taken all memory by then. */
REKNIT_MUST_USE reknit_status rk_group_reserve_memory(rk_gpu *gpu, const reknit_group *group,
                                                      rk_error *error);

/* For a communicator that is about to be made. It frees the reserve, so NCCL must be idle. */
REKNIT_MUST_USE reknit_status rk_group_record_open(rk_gpu *gpu, const reknit_group *group,
                                                   rk_group_record **record, rk_error *error);

REKNIT_MUST_USE reknit_status rk_group_records_free(rk_gpu *gpu, rk_error *error);
