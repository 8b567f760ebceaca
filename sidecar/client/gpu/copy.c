/* Copies lent state between the device and shared memory, in the order of the user's stream. */
#include "client/gpu/state.h"

static reknit_status copy_in_context(reknit_world *world, bool to_device, rk_span host,
                                     const void *buffer, CUstream stream) {
    rk_device *device = &world->gpu->device;
    uint8_t *arena = world->input.bytes;
    RK_TRY(rk_gpu_pin_arena(world));
    RK_TRY(rk_device_copy(device, to_device ? RK_TO_DEVICE : RK_TO_HOST,
                          (rk_pinned){arena + host.offset, device->pins}, (uintptr_t)buffer,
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
