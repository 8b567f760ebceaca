/* The little of CUDA's driver and of NCCL that Reknit uses, loaded at run time.
 *
 * It is declared here so that every build of libreknit can use a GPU, also one made with no
 * toolkit. With RK_NVIDIA_HEADERS the types come from NVIDIA's headers instead, and
 * tests/gpu/abi_check.c holds each line below against them. */
#pragma once

#include "base/text.h"

#define RK_NVIDIA_CONSTANTS(X)                                                                     \
    X(CUDA_SUCCESS, 0)                                                                             \
    X(CUDA_ERROR_INVALID_VALUE, 1)                                                                 \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                                                     \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                                            \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(ncclSuccess, 0)                                                                              \
    X(ncclInProgress, 7)                                                                           \
    X(ncclSum, 0)                                                                                  \
    X(ncclProd, 1)                                                                                 \
    X(ncclMax, 2)                                                                                  \
    X(ncclMin, 3)                                                                                  \
    X(ncclAvg, 4)                                                                                  \
    X(ncclInt8, 0)                                                                                 \
    X(ncclUint8, 1)                                                                                \
    X(ncclInt32, 2)                                                                                \
    X(ncclUint32, 3)                                                                               \
    X(ncclInt64, 4)                                                                                \
    X(ncclUint64, 5)                                                                               \
    X(ncclFloat16, 6)                                                                              \
    X(ncclFloat32, 7)                                                                              \
    X(ncclFloat64, 8)                                                                              \
    X(ncclBfloat16, 9)

/* ncclConfig_t as of the oldest release that will do. Later ones add defaults for the rest. */
typedef struct {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
    int trafficClass;
} rk_nccl_config;

#define RK_NCCL_CONFIG_MAGIC 0xcafebeef
/* In earlier releases an abort is known to hang. */
#define RK_OLDEST_NCCL 22602

#ifdef RK_NVIDIA_HEADERS
#include <cuda.h>
#include <nccl.h>
#else
#define RK_ENUMERATOR(name, value) name = (value),
enum {
    RK_NVIDIA_CONSTANTS(RK_ENUMERATOR)
};
typedef int CUresult, CUdevice, CUpointer_attribute, CUstreamCaptureStatus, CUstreamCaptureMode;
typedef int ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct ncclComm *ncclComm_t;
typedef rk_nccl_config ncclConfig_t;
typedef struct {
    char internal[128];
} ncclUniqueId;
#endif

/* X(result, symbol, parameters...). */
#define RK_CUDA_FUNCTIONS(X)                                                                       \
    X(CUresult, cuInit, unsigned)                                                                  \
    X(CUresult, cuGetErrorString, CUresult, const char **)                                         \
    X(CUresult, cuPointerGetAttribute, void *, CUpointer_attribute, CUdeviceptr)                   \
    X(CUresult, cuDeviceGet, CUdevice *, int)                                                      \
    X(CUresult, cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                   \
    X(CUresult, cuDevicePrimaryCtxRelease_v2, CUdevice)                                            \
    X(CUresult, cuCtxPushCurrent_v2, CUcontext)                                                    \
    X(CUresult, cuCtxPopCurrent_v2, CUcontext *)                                                   \
    X(CUresult, cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)                          \
    X(CUresult, cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                            \
    X(CUresult, cuStreamCreateWithPriority, CUstream *, unsigned, int)                             \
    X(CUresult, cuStreamDestroy_v2, CUstream)                                                      \
    X(CUresult, cuStreamSynchronize, CUstream)                                                     \
    X(CUresult, cuStreamQuery, CUstream)                                                           \
    X(CUresult, cuStreamWaitEvent, CUstream, CUevent, unsigned)                                    \
    X(CUresult, cuEventCreate, CUevent *, unsigned)                                                \
    X(CUresult, cuEventDestroy_v2, CUevent)                                                        \
    X(CUresult, cuEventRecord, CUevent, CUstream)                                                  \
    X(CUresult, cuEventQuery, CUevent)                                                             \
    X(CUresult, cuMemAlloc_v2, CUdeviceptr *, size_t)                                              \
    X(CUresult, cuMemFree_v2, CUdeviceptr)                                                         \
    X(CUresult, cuMemAllocHost_v2, void **, size_t)                                                \
    X(CUresult, cuMemFreeHost, void *)                                                             \
    X(CUresult, cuMemHostRegister_v2, void *, size_t, unsigned)                                    \
    X(CUresult, cuMemHostUnregister, void *)                                                       \
    X(CUresult, cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                       \
    X(CUresult, cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                 \
    X(CUresult, cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)

#define RK_NCCL_FUNCTIONS(X)                                                                       \
    X(ncclResult_t, ncclGetVersion, int *)                                                         \
    X(const char *, ncclGetErrorString, ncclResult_t)                                              \
    X(const char *, ncclGetLastError, ncclComm_t)                                                  \
    X(ncclResult_t, ncclGetUniqueId, ncclUniqueId *)                                               \
    X(ncclResult_t, ncclCommInitRankConfig, ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *)  \
    X(ncclResult_t, ncclCommGetAsyncError, ncclComm_t, ncclResult_t *)                             \
    X(ncclResult_t, ncclCommAbort, ncclComm_t)                                                     \
    X(ncclResult_t, ncclAllReduce, const void *, void *, size_t, ncclDataType_t, ncclRedOp_t,      \
      ncclComm_t, CUstream)                                                                        \
    X(ncclResult_t, ncclBroadcast, const void *, void *, size_t, ncclDataType_t, int, ncclComm_t,  \
      CUstream)                                                                                    \
    X(ncclResult_t, ncclAllGather, const void *, void *, size_t, ncclDataType_t, ncclComm_t,       \
      CUstream)

// NOLINTNEXTLINE(bugprone-macro-parentheses): it makes a declaration
#define RK_FUNCTION_POINTER(result, symbol, ...) result (*symbol)(__VA_ARGS__);

typedef struct {
    RK_CUDA_FUNCTIONS(RK_FUNCTION_POINTER)
} rk_cuda;

typedef struct {
    RK_NCCL_FUNCTIONS(RK_FUNCTION_POINTER)
} rk_nccl;

/* Both take the copy that the process has loaded already, if there is one, and never unload it.
 * $REKNIT_NCCL_LIBRARY names another NCCL. INVALID says what is missing. */
REKNIT_MUST_USE reknit_status rk_cuda_load(rk_cuda *cuda, rk_error *error);
REKNIT_MUST_USE reknit_status rk_nccl_load(rk_nccl *nccl, rk_error *error);

/* As "2.28.9". Empty unless the process has loaded NCCL already. */
rk_short_text rk_nccl_loaded_version(void);

/* It has, and that release will do. */
bool rk_nccl_is_loaded(void);

REKNIT_MUST_USE reknit_status rk_cuda_check(const rk_cuda *cuda, CUresult result, const char *call,
                                            rk_error *error);

/* Calls a function of the driver, and gives a status. */
#define RK_CUDA(cuda, error, symbol, ...)                                                          \
    rk_cuda_check(cuda, (cuda)->symbol(__VA_ARGS__), #symbol, error)
