/* What the double of NCCL needs from the double of CUDA's driver. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#define EXPORTED __attribute__((visibility("default")))

/* Where the "GPU" keeps these bytes, or NULL unless they lie in one allocation. */
EXPORTED void *double_resolve(CUdeviceptr address, size_t size);

/* Whether this thread has a current context. */
EXPORTED bool double_has_context(void);

/* Queues a kernel, which takes the argument over. */
EXPORTED CUresult double_launch(CUstream stream, void (*kernel)(void *), void *argument);
