#include "client/gpu/device.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

static reknit_status refuse(const void *buffer, rk_error *error) {
    return RK_FAIL(error, REKNIT_INVALID, "the buffer at %p is not device memory", buffer);
}

static reknit_status ask(const rk_cuda *cuda, const void *buffer, CUpointer_attribute attribute,
                         int *value, rk_error *error) {
    CUresult result = cuda->cuPointerGetAttribute(value, attribute, (uintptr_t)buffer);
    return result == CUDA_ERROR_INVALID_VALUE
               ? refuse(buffer, error)
               : rk_cuda_check(cuda, result, "cuPointerGetAttribute", error);
}

reknit_status rk_device_locate(const rk_cuda *cuda, const void *buffer, int *ordinal,
                               rk_error *error) {
    return ask(cuda, buffer, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ordinal, error);
}

reknit_status rk_device_refuse_host_memory(const rk_device *device, const void *buffer,
                                           rk_error *error) {
    int type = 0;
    RK_TRY(ask(&device->cuda, buffer, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, &type, error));
    return type == CU_MEMORYTYPE_DEVICE ? REKNIT_OK : refuse(buffer, error);
}

reknit_status rk_device_enter(const rk_device *device, rk_error *error) {
    return RK_CUDA(&device->cuda, error, cuCtxPushCurrent_v2, device->context);
}

reknit_status rk_device_leave(const rk_device *device, reknit_status status, rk_error *error) {
    CUcontext popped = NULL;
    CUresult result = device->cuda.cuCtxPopCurrent_v2(&popped);
    return status != REKNIT_OK ? status
                               : rk_cuda_check(&device->cuda, result, "cuCtxPopCurrent", error);
}

reknit_status rk_device_allow_captures(const rk_device *device, rk_error *error) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    return RK_CUDA(&device->cuda, error, cuThreadExchangeStreamCaptureMode, &mode);
}

reknit_status rk_device_refuse_capture(const rk_device *device, CUstream stream, rk_error *error) {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = device->cuda.cuStreamIsCapturing(stream, &capture);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "this stream is being captured into a CUDA graph, whose replays could not "
                       "be recovered: make the call outside the capture");
    }
    return rk_cuda_check(&device->cuda, result, "cuStreamIsCapturing", error);
}

/* So that a collective overlaps the kernels that were queued before it. */
static reknit_status make_stream(const rk_device *device, CUstream *stream, rk_error *error) {
    const int highest = -100; /* the driver clamps it */
    return RK_CUDA(&device->cuda, error, cuStreamCreateWithPriority, stream, CU_STREAM_NON_BLOCKING,
                   highest);
}

reknit_status rk_device_make_event(const rk_device *device, CUevent *event, rk_error *error) {
    return *event ? REKNIT_OK
                  : RK_CUDA(&device->cuda, error, cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
}

reknit_status rk_device_free_event(const rk_device *device, CUevent event, rk_error *error) {
    return event ? RK_CUDA(&device->cuda, error, cuEventDestroy_v2, event) : REKNIT_OK;
}

static reknit_status acquire(rk_device *device, rk_error *error) {
    RK_TRY(RK_CUDA(&device->cuda, error, cuMemAllocHost_v2, &device->host_scratch,
                   RK_HOST_SCRATCH_BYTES));
    RK_TRY(rk_device_make_event(device, &device->previous_gathered, error));
    RK_TRY(rk_device_make_event(device, &device->previous_on_host, error));
    RK_TRY(make_stream(device, &device->previous, error));
    RK_TRY(make_stream(device, &device->inbound, error));
    return make_stream(device, &device->work, error);
}

reknit_status rk_device_open(rk_device *device, rk_error *error) {
    const rk_cuda *cuda = &device->cuda;
    RK_TRY(RK_CUDA(cuda, error, cuDeviceGet, &device->handle, device->ordinal));
    RK_TRY(RK_CUDA(cuda, error, cuDevicePrimaryCtxRetain, &device->context, device->handle));
    RK_TRY(rk_device_enter(device, error));
    return rk_device_leave(device, acquire(device, error), error);
}

reknit_status rk_device_free_scratch(rk_device *device, rk_error *error) {
    CUdeviceptr scratch = device->scratch;
    device->scratch = device->scratch_size = 0;
    return scratch ? RK_CUDA(&device->cuda, error, cuMemFree_v2, scratch) : REKNIT_OK;
}

static reknit_status release(rk_device *device, rk_error *error) {
    rk_device_forget_uses(device);
    RK_TRY(rk_device_unpin_unused(device, error));
    if (device->host_scratch) {
        RK_TRY(RK_CUDA(&device->cuda, error, cuMemFreeHost, device->host_scratch));
    }
    RK_TRY(rk_device_free_event(device, device->previous_gathered, error));
    RK_TRY(rk_device_free_event(device, device->previous_on_host, error));
    CUstream streams[] = {device->previous, device->inbound, device->work};
    for (size_t i = 0; i < RK_COUNT(streams) && streams[i]; i++) {
        RK_TRY(RK_CUDA(&device->cuda, error, cuStreamDestroy_v2, streams[i]));
    }
    return rk_device_free_scratch(device, error);
}

reknit_status rk_device_close(rk_device *device, rk_error *error) {
    if (!device->context) {
        return REKNIT_OK;
    }
    RK_TRY(rk_device_enter(device, error));
    RK_TRY(rk_device_leave(device, release(device, error), error));
    return RK_CUDA(&device->cuda, error, cuDevicePrimaryCtxRelease_v2, device->handle);
}

static reknit_status add_pin(rk_device *device, uint8_t *start, uint8_t *end, rk_error *error) {
    size_t size = (size_t)(end - start);
    reknit_status status = RK_CUDA(&device->cuda, error, cuMemHostRegister_v2, start, size, 0);
    if (status != REKNIT_OK) {
        rk_error_prefix(error, "cannot pin %s of shared memory", rk_text_bytes(size).text);
        return status;
    }
    rk_pin *pin = rk_allocate(1, sizeof *pin);
    *pin = (rk_pin){start, end, device->pins, end};
    device->pins = pin;
    return REKNIT_OK;
}

reknit_status rk_device_pin(rk_device *device, uint8_t *start, uint8_t *end, rk_error *error) {
    while (start < end) {
        uint8_t *gap_end = end;
        rk_pin *pin = device->pins;
        for (; pin && (pin->start > start || pin->end <= start); pin = pin->older) {
            gap_end = pin->start > start ? RK_MIN(gap_end, pin->start) : gap_end;
        }
        if (pin) {
            pin->used_end = RK_MAX(pin->used_end, RK_MIN(pin->end, end));
        } else {
            RK_TRY(add_pin(device, start, gap_end, error));
        }
        start = pin ? pin->end : gap_end;
    }
    return REKNIT_OK;
}

size_t rk_device_unused_pinned_bytes(const rk_device *device) {
    size_t unused = 0;
    for (const rk_pin *pin = device->pins; pin; pin = pin->older) {
        unused += (size_t)(pin->end - pin->used_end);
    }
    return unused;
}

reknit_status rk_device_unpin_unused(rk_device *device, rk_error *error) {
    for (rk_pin **link = &device->pins; *link;) {
        rk_pin pin = **link;
        if (pin.used_end == pin.end) {
            link = &(*link)->older;
            continue;
        }
        free(*link);
        *link = pin.older;
        RK_TRY(RK_CUDA(&device->cuda, error, cuMemHostUnregister, pin.start));
    }
    return REKNIT_OK;
}

void rk_device_forget_uses(rk_device *device) {
    for (rk_pin *pin = device->pins; pin; pin = pin->older) {
        pin->used_end = pin->start;
    }
}

reknit_status rk_device_reserve_scratch(rk_device *device, size_t size, rk_error *error) {
    if (size <= device->scratch_size) {
        return REKNIT_OK;
    }
    RK_TRY(rk_device_free_scratch(device, error));
    CUdeviceptr scratch = 0;
    reknit_status status = RK_CUDA(&device->cuda, error, cuMemAlloc_v2, &scratch, size);
    if (status == REKNIT_NO_MEMORY) {
        return RK_FAIL(error, status,
                       "GPU %d is out of memory: NCCL runs out of place, so %s must be free for "
                       "the result. Use smaller calls, or transport=staged",
                       device->ordinal, rk_text_bytes(size).text);
    }
    RK_TRY(status);
    device->scratch = scratch;
    device->scratch_size = size;
    return REKNIT_OK;
}

/* The driver refuses a copy that spans two registrations, so there is one for each. */
reknit_status rk_device_copy(const rk_device *device, rk_direction direction, rk_pinned host,
                             CUdeviceptr buffer, size_t length, CUstream stream, rk_error *error) {
    const rk_cuda *cuda = &device->cuda;
    for (const rk_pin *pin = host.pins; pin; pin = pin->older) {
        uint8_t *from = RK_MAX(pin->start, host.bytes);
        uint8_t *to = RK_MIN(pin->end, host.bytes + length);
        if (from >= to) {
            continue;
        }
        CUdeviceptr there = buffer + (size_t)(from - host.bytes);
        size_t size = (size_t)(to - from);
        RK_TRY(direction == RK_TO_HOST
                   ? RK_CUDA(cuda, error, cuMemcpyDtoHAsync_v2, from, there, size, stream)
                   : RK_CUDA(cuda, error, cuMemcpyHtoDAsync_v2, there, from, size, stream));
    }
    return REKNIT_OK;
}

reknit_status rk_device_progress(const rk_device *device, CUresult answer, bool *done,
                                 rk_error *error) {
    *done = answer == CUDA_SUCCESS;
    return answer == CUDA_ERROR_NOT_READY
               ? REKNIT_OK
               : rk_cuda_check(&device->cuda, answer, "queued work", error);
}
