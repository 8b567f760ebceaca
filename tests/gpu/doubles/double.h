/* What the double of NCCL, and the tests, need from the double of CUDA's driver. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#define EXPORTED __attribute__((visibility("default")))

typedef struct {
    _Atomic uint64_t waits;     /* of the main thread, for a stream */
    _Atomic uint64_t copied;    /* bytes to or from the host, on streams with a priority */
    _Atomic uint64_t allocated; /* bytes of device memory, now */
    _Atomic uint64_t pinned;    /* bytes of host memory, by libreknit, now */
    _Atomic uint64_t pinnings;
} double_tally;

EXPORTED extern double_tally double_counted;

/* Where the "GPU" keeps these bytes, or NULL unless they lie in one allocation. */
EXPORTED void *double_resolve(CUdeviceptr address, size_t size);

/* Whether this thread has a current context. */
EXPORTED bool double_has_context(void);

/* Queues a kernel, which takes the argument over. */
EXPORTED CUresult double_launch(CUstream stream, void (*kernel)(void *), void *argument);
