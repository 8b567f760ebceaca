#include "client/gpu/host_memory.h"

#include "client/gpu/wait.h"

enum {
    WORTH_RELEASING = 4 << 20
};

reknit_status rk_gpu_pin(reknit_world *world, rk_span span, rk_pinned *pinned) {
    rk_device *device = &world->gpu->device;
    uint8_t *file = world->input.bytes;
    uint64_t start = span.offset / RK_INPUT_UNIT * RK_INPUT_UNIT;
    uint64_t end = rk_input_arena_round_up(&world->arena, span.offset + span.length);
    RK_TRY(rk_device_pin(device, file + start, file + end, &world->error));
    *pinned = (rk_pinned){file + span.offset, device->pins};
    return REKNIT_OK;
}

reknit_status rk_gpu_copy_and_drain(rk_gpu *gpu, rk_direction direction, rk_pinned host,
                                    CUdeviceptr buffer, size_t length, rk_error *error) {
    const rk_device *device = &gpu->device;
    if (host.pins) {
        RK_TRY(rk_device_copy(device, direction, host, buffer, length, device->work, error));
        return rk_gpu_drain(gpu, device->work, error);
    }
    uint8_t *scratch = device->host_scratch;
    const rk_pin pin = {.start = scratch, .end = scratch + RK_HOST_SCRATCH_BYTES};
    for (size_t done = 0; done < length; done += RK_HOST_SCRATCH_BYTES) {
        size_t size = RK_MIN(length - done, RK_HOST_SCRATCH_BYTES);
        if (direction == RK_TO_DEVICE) {
            memcpy(scratch, host.bytes + done, size);
        }
        RK_TRY(rk_device_copy(device, direction, (rk_pinned){scratch, &pin}, buffer + done, size,
                              device->work, error));
        RK_TRY(rk_gpu_drain(gpu, device->work, error));
        if (direction == RK_TO_HOST) {
            memcpy(host.bytes + done, scratch, size);
        }
    }
    return REKNIT_OK;
}

static reknit_status copy_in_context(reknit_world *world, bool to_device, rk_span host,
                                     const void *buffer, CUstream stream) {
    rk_device *device = &world->gpu->device;
    rk_pinned pinned;
    RK_TRY(rk_gpu_pin(world, host, &pinned));
    RK_TRY(rk_device_copy(device, to_device ? RK_TO_DEVICE : RK_TO_HOST, pinned, (uintptr_t)buffer,
                          host.length, stream, &world->error));
    return RK_CUDA(&device->cuda, &world->error, cuStreamSynchronize, stream);
}

reknit_status rk_gpu_copy(reknit_world *world, bool to_device, rk_span host, const void *buffer,
                          void *stream) {
    if (!world->gpu) {
        RK_TRY(rk_gpu_open(world, buffer));
    }
    const rk_device *device = &world->gpu->device;
    RK_TRY(rk_device_enter(device, &world->error));
    return rk_device_leave(device, copy_in_context(world, to_device, host, buffer, stream),
                           &world->error);
}

static reknit_status unpin_unused(rk_device *device, rk_error *error) {
    RK_TRY(RK_CUDA(&device->cuda, error, cuStreamSynchronize, device->previous));
    return rk_device_unpin_unused(device, error);
}

/* No pin is in use beyond what the arena has needed, so none is left over the pages that go. */
static reknit_status release(reknit_world *world, uint64_t needed) {
    rk_device *device = &world->gpu->device;
    RK_TRY(rk_device_enter(device, &world->error));
    RK_TRY(rk_device_leave(device, unpin_unused(device, &world->error), &world->error));
    RK_TRY(rk_world_request(world, &(rk_packet){.kind = RK_PACKET_SHRINK, .value = needed}));
    world->arena.granted = needed;
    return REKNIT_OK;
}

/* It looks half as often after each release, so that what is needed now and then comes to stay. */
reknit_status rk_gpu_trim_host_memory(reknit_world *world) {
    rk_gpu *gpu = world->gpu;
    if (!gpu || ++gpu->segments < 2ULL << gpu->trims) {
        return REKNIT_OK;
    }
    gpu->segments = 0;
    uint64_t needed = rk_input_arena_take_peak(&world->arena);
    if (world->arena.granted - needed >= WORTH_RELEASING ||
        rk_device_unused_pinned_bytes(&gpu->device) >= WORTH_RELEASING) {
        gpu->trims++;
        RK_TRY(release(world, needed));
    }
    rk_device_forget_uses(&gpu->device);
    return REKNIT_OK;
}
