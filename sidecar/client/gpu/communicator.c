#include "client/gpu/communicator.h"

#include <limits.h>

_Static_assert(sizeof(ncclUniqueId) == RK_NCCL_ID_SIZE, "the id travels in shared memory");

enum {
    NONE = -1
};

static const int TYPES[] = {[REKNIT_BOOL] = NONE,
                            [REKNIT_INT8] = ncclInt8,
                            [REKNIT_UINT8] = ncclUint8,
                            [REKNIT_INT16] = NONE,
                            [REKNIT_UINT16] = NONE,
                            [REKNIT_INT32] = ncclInt32,
                            [REKNIT_UINT32] = ncclUint32,
                            [REKNIT_INT64] = ncclInt64,
                            [REKNIT_UINT64] = ncclUint64,
                            [REKNIT_FLOAT16] = ncclFloat16,
                            [REKNIT_BFLOAT16] = ncclBfloat16,
                            [REKNIT_FLOAT32] = ncclFloat32,
                            [REKNIT_FLOAT64] = ncclFloat64};
static const int OPS[] = {[REKNIT_SUM] = ncclSum, [REKNIT_AVG] = ncclAvg, [REKNIT_PROD] = ncclProd,
                          [REKNIT_MIN] = ncclMin, [REKNIT_MAX] = ncclMax, [REKNIT_AND] = NONE,
                          [REKNIT_OR] = NONE,     [REKNIT_XOR] = NONE};

bool rk_communicator_carries(const rk_signature *signature) {
    bool rounds = signature->op == REKNIT_AVG && signature->type < REKNIT_FLOAT16;
    return rk_call_can_use_nccl(signature->kind) &&
           (!rk_call_reduces(signature->kind) ||
            (TYPES[signature->type] != NONE && OPS[signature->op] != NONE && !rounds));
}

static reknit_status check(const rk_nccl *nccl, ncclResult_t result, const char *what,
                           rk_error *error) {
    if (result == ncclSuccess || result == ncclInProgress) {
        return REKNIT_OK;
    }
    const char *detail = nccl->ncclGetLastError(NULL);
    bool has_detail = detail && detail[0];
    return RK_FAIL(error, REKNIT_UNAVAILABLE, "%s gave \"%s\"%s%s", what,
                   nccl->ncclGetErrorString(result), has_detail ? ": " : "",
                   has_detail ? detail : "");
}

#define NCCL(nccl, error, symbol, ...) check(nccl, (nccl)->symbol(__VA_ARGS__), #symbol, error)

reknit_status rk_communicator_make_id(const rk_nccl *nccl, uint8_t id[RK_NCCL_ID_SIZE],
                                      rk_error *error) {
    ncclUniqueId made;
    RK_TRY(NCCL(nccl, error, ncclGetUniqueId, &made));
    memcpy(id, &made, sizeof made);
    return REKNIT_OK;
}

reknit_status rk_communicator_start(rk_communicator *communicator,
                                    const uint8_t id[RK_NCCL_ID_SIZE], uint32_t size, uint32_t rank,
                                    rk_error *error) {
    rk_nccl_config config = {.size = sizeof config,
                             .magic = RK_NCCL_CONFIG_MAGIC,
                             .version = RK_OLDEST_NCCL,
                             .blocking = 0,
                             .cgaClusterSize = INT_MIN, /* NCCL's word for its default */
                             .minCTAs = INT_MIN,
                             .maxCTAs = INT_MIN,
                             .splitShare = INT_MIN,
                             .trafficClass = INT_MIN};
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    communicator->size = size;
    return NCCL(communicator->nccl, error, ncclCommInitRankConfig, &communicator->handle, (int)size,
                unique, (int)rank, (ncclConfig_t *)&config);
}

/* For some counts, NCCL's average of one rank leaves the last elements unwritten. Its sum is a
 * copy.
 */
static ncclRedOp_t op_of(const rk_communicator *communicator, const rk_signature *signature) {
    return (ncclRedOp_t)OPS[communicator->size == 1 ? REKNIT_SUM : signature->op];
}

static reknit_status launch(const rk_communicator *communicator, const rk_signature *signature,
                            uint32_t root, const void *send, void *recv, CUstream stream,
                            rk_error *error) {
    const rk_nccl *nccl = communicator->nccl;
    ncclComm_t handle = communicator->handle;
    size_t bytes = signature->count * rk_type_size(signature->type);
    switch (signature->kind) {
    case RK_CALL_ALLGATHER:
        return NCCL(nccl, error, ncclAllGather, send, recv, bytes, ncclUint8, handle, stream);
    case RK_CALL_BROADCAST:
        return NCCL(nccl, error, ncclBroadcast, send ? send : recv, recv, bytes, ncclUint8,
                    (int)root, handle, stream);
    default:
        return NCCL(nccl, error, ncclAllReduce, send, recv, signature->count,
                    (ncclDataType_t)TYPES[signature->type], op_of(communicator, signature), handle,
                    stream);
    }
}

/* The driver may keep this waiting, with the lock. If that is for a resident call's kernel that
 * hangs, the abort cannot begin, and its deadline ends the trainer. The caller's own call of the
 * driver, just before, makes that very rare. */
reknit_status rk_communicator_launch(rk_communicator *communicator, const rk_signature *signature,
                                     uint32_t root, const void *send, void *recv, CUstream stream,
                                     rk_error *error) {
    pthread_mutex_lock(&communicator->lock);
    reknit_status status = communicator->handle
                               ? launch(communicator, signature, root, send, recv, stream, error)
                               : REKNIT_INTERRUPTED;
    pthread_mutex_unlock(&communicator->lock);
    return status;
}

reknit_status rk_communicator_poll(rk_communicator *communicator, bool *ready, rk_error *error) {
    const rk_nccl *nccl = communicator->nccl;
    ncclResult_t state = ncclSuccess;
    pthread_mutex_lock(&communicator->lock);
    ncclComm_t handle = communicator->handle;
    reknit_status status =
        handle ? NCCL(nccl, error, ncclCommGetAsyncError, handle, &state) : REKNIT_INTERRUPTED;
    *ready = status == REKNIT_OK && state == ncclSuccess;
    pthread_mutex_unlock(&communicator->lock);
    return status == REKNIT_OK ? check(nccl, state, "the communicator", error) : status;
}

reknit_status rk_communicator_abort(rk_communicator *communicator, rk_error *error) {
    pthread_mutex_lock(&communicator->lock);
    ncclComm_t handle = communicator->handle;
    communicator->handle = NULL;
    pthread_mutex_unlock(&communicator->lock);
    return handle ? NCCL(communicator->nccl, error, ncclCommAbort, handle) : REKNIT_OK;
}
