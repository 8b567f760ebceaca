/* Holds client/gpu/nvidia.h against the toolkit. It compiles only if each type and constant agrees
 * with the real headers, and links only if the real libraries have each symbol. It is never run. */
#define RK_NVIDIA_HEADERS
#include "client/gpu/nvidia.h"

#define SAME_VALUE(name, value) _Static_assert((name) == (value), #name);
RK_NVIDIA_CONSTANTS(SAME_VALUE)

#define SAME_PLACE(field)                                                                          \
    _Static_assert(offsetof(rk_nccl_config, field) == offsetof(ncclConfig_t, field), #field)
SAME_PLACE(size);
SAME_PLACE(magic);
SAME_PLACE(version);
SAME_PLACE(blocking);
SAME_PLACE(cgaClusterSize);
SAME_PLACE(minCTAs);
SAME_PLACE(maxCTAs);
SAME_PLACE(netName);
SAME_PLACE(splitShare);
SAME_PLACE(trafficClass);

_Static_assert(sizeof(CUresult) == sizeof(int) && sizeof(CUdevice) == sizeof(int) &&
                   sizeof(CUpointer_attribute) == sizeof(int) &&
                   sizeof(CUstreamCaptureStatus) == sizeof(int) &&
                   sizeof(CUstreamCaptureMode) == sizeof(int) &&
                   sizeof(ncclResult_t) == sizeof(int) && sizeof(ncclDataType_t) == sizeof(int) &&
                   sizeof(ncclRedOp_t) == sizeof(int) && sizeof(CUdeviceptr) == sizeof(long long),
               "the types that stand in for these have their sizes");

#define REAL(result, symbol, ...) symbol,
rk_cuda real_cuda = {RK_CUDA_FUNCTIONS(REAL)};
rk_nccl real_nccl = {RK_NCCL_FUNCTIONS(REAL)};

int main(void) {
    return !real_cuda.cuInit || !real_nccl.ncclGetVersion;
}
