#include "client/gpu/sum_order.h"

#include <math.h>

#include "client/gpu/wait.h"

enum {
    PERIOD = 1024,       /* floats, after which the pattern repeats */
    SAMPLES = 32,        /* periods that are read back, as each chunk has an order of its own */
    MOST_PERIODS = 4096, /* 16 MiB, near the size of a bucket of gradients */
    PERIOD_BYTES = PERIOD * sizeof(float)
};

/* NCCL chooses its algorithm by the size. */
static const size_t PERIODS[] = {1, 256, MOST_PERIODS};

/* From 1 to 2, with every bit of the fraction in use. */
static float pattern(uint32_t rank, size_t index) {
    uint32_t bits = (rank * PERIOD + (uint32_t)index + 1) * 0x9e3779b1U;
    bits = (bits ^ bits >> 15) * 0x85ebca6bU;
    return 1 + (float)(bits >> 9) / (1 << 23);
}

static reknit_status fill(const rk_device *device, const float *period, size_t length,
                          rk_error *error) {
    const rk_cuda *cuda = &device->cuda;
    CUdeviceptr start = device->scratch;
    RK_TRY(RK_CUDA(cuda, error, cuMemcpyHtoDAsync_v2, start, period, PERIOD_BYTES, device->work));
    for (size_t filled = PERIOD_BYTES; filled < length; filled *= 2) {
        RK_TRY(RK_CUDA(cuda, error, cuMemcpyDtoDAsync_v2, start + filled, start,
                       RK_MIN(filled, length - filled), device->work));
    }
    return REKNIT_OK;
}

/* Leaves SAMPLES periods of the sum in `host`, where it finds one period of this rank's input. */
static reknit_status add_up(rk_gpu *gpu, rk_communicator *communicator, size_t periods, float *host,
                            rk_error *error) {
    const rk_device *device = &gpu->device;
    rk_signature sum = {.kind = RK_CALL_ALLREDUCE,
                        .type = REKNIT_FLOAT32,
                        .op = REKNIT_SUM,
                        .count = periods * PERIOD};
    void *buffer = (void *)(uintptr_t)device->scratch;
    RK_TRY(fill(device, host, periods * PERIOD_BYTES, error));
    RK_TRY(rk_communicator_launch(communicator, &sum, 0, buffer, buffer, device->work, error));
    RK_TRY(rk_gpu_await_launch(gpu, communicator, error));
    for (size_t i = 0; i < SAMPLES; i++) {
        CUdeviceptr sample = device->scratch + i * periods / SAMPLES * PERIOD_BYTES;
        RK_TRY(RK_CUDA(&device->cuda, error, cuMemcpyDtoHAsync_v2, host + i * PERIOD, sample,
                       PERIOD_BYTES, device->work));
    }
    return rk_gpu_await_kernel(gpu, communicator, error);
}

static reknit_status check_and_hash(const float *sums, uint32_t size, uint64_t *hash,
                                    rk_error *error) {
    for (size_t index = 0; index < PERIOD; index++) {
        double exact = 0;
        for (uint32_t rank = 0; rank < size; rank++) {
            exact += pattern(rank, index);
        }
        for (size_t i = 0; i < SAMPLES; i++) {
            float sum = sums[i * PERIOD + index];
            if (!(fabs(sum - exact) <= exact * size * 0x1p-24)) {
                return RK_FAIL(error, REKNIT_UNAVAILABLE,
                               "a new communicator added a test pattern up to %g, and not to %g",
                               sum, exact);
            }
            uint32_t bits = 0;
            memcpy(&bits, &sum, sizeof bits);
            *hash = (*hash ^ bits) * 0x100000001b3U;
        }
    }
    return REKNIT_OK;
}

reknit_status rk_sum_order_measure(rk_gpu *gpu, rk_communicator *communicator, uint32_t size,
                                   uint32_t rank, uint64_t *order, rk_error *error) {
    _Static_assert(SAMPLES * PERIOD_BYTES <= RK_HOST_SCRATCH_BYTES, "the samples fit");
    rk_device *device = &gpu->device;
    RK_TRY(rk_device_reserve_scratch(device, (size_t)MOST_PERIODS * PERIOD_BYTES, error));
    float *host = device->host_scratch;
    uint64_t hash = 0;
    for (size_t i = 0; i < RK_COUNT(PERIODS); i++) {
        for (size_t index = 0; index < PERIOD; index++) {
            host[index] = pattern(rank, index);
        }
        RK_TRY(add_up(gpu, communicator, PERIODS[i], host, error));
        RK_TRY(check_and_hash(host, size, &hash, error));
    }
    *order = hash ? hash : 1;
    return REKNIT_OK;
}
