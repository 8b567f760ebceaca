/* Copies the previous weights to pinned memory, without making the host or the user's stream wait.
 *
 * A copy to the host is slow, and the user's next kernels may change the weights. So the user's
 * stream makes a quick copy on the device, into buffers that are free just then, and a side stream
 * takes that to the host. What finds no room goes to the host on the user's stream. */
#include <stdlib.h>

#include "base/memory.h"
#include "client/gpu/host_memory.h"

typedef struct {
    CUdeviceptr from;
    rk_span to;
} later_copy;

typedef struct {
    reknit_world *world;
    const rk_device *device;
    const rk_resident_buffers *room;
    size_t buffer; /* of those, the one that is being filled */
    size_t filled;
    later_copy *later;
    size_t count;
    size_t capacity;
} copier;

static reknit_status to_host(const copier *self, later_copy copy, CUstream stream) {
    rk_pinned host = {self->world->input.bytes + copy.to.offset, self->device->pins};
    return rk_device_copy(self->device, RK_TO_HOST, host, copy.from, copy.to.length, stream,
                          &self->world->error);
}

static void copy_later(copier *self, later_copy copy) {
    /* The driver refuses a copy that spans two allocations. */
    rk_span *last = self->filled > 0 ? &self->later[self->count - 1].to : NULL;
    if (last && last->offset + last->length == copy.to.offset) {
        last->length += copy.to.length;
        return;
    }
    self->later = rk_grow(self->later, &self->capacity, self->count + 1, sizeof copy);
    self->later[self->count++] = copy;
}

static reknit_status take_piece(copier *self, const rk_gpu_piece *piece) {
    later_copy rest = {(uintptr_t)piece->buffer, piece->host};
    while (rest.to.length > 0 && self->buffer < self->room->count) {
        const rk_resident_buffer *buffer = &self->room->items[self->buffer];
        CUdeviceptr place = (uintptr_t)buffer->address + self->filled;
        size_t length = RK_MIN(rest.to.length, buffer->size - self->filled);
        RK_TRY(RK_CUDA(&self->device->cuda, &self->world->error, cuMemcpyDtoDAsync_v2, place,
                       rest.from, length, piece->stream));
        copy_later(self, (later_copy){place, {rest.to.offset, length}});
        rest = (later_copy){rest.from + length, {rest.to.offset + length, rest.to.length - length}};
        self->filled = (self->filled + length) % buffer->size;
        self->buffer += self->filled == 0;
    }
    return to_host(self, rest, piece->stream);
}

/* The pieces have one stream. The last copy may still be writing to the same pinned memory. */
static reknit_status take_pieces(copier *self, const rk_gpu_piece *pieces, size_t count) {
    const rk_device *device = self->device;
    rk_error *error = &self->world->error;
    CUstream stream = pieces->stream;
    RK_TRY(RK_CUDA(&device->cuda, error, cuStreamWaitEvent, stream, device->previous_on_host, 0));
    for (size_t i = 0; i < count; i++) {
        RK_TRY(take_piece(self, &pieces[i]));
    }
    RK_TRY(RK_CUDA(&device->cuda, error, cuEventRecord, device->previous_gathered, stream));
    return RK_CUDA(&device->cuda, error, cuStreamWaitEvent, device->previous,
                   device->previous_gathered, 0);
}

/* Neighbours share a pin, which saves calls of the driver in each step. */
static reknit_status pin_pieces(reknit_world *world, const rk_gpu_piece *pieces, size_t count) {
    for (size_t i = 0; i < count;) {
        rk_span run = pieces[i].host;
        for (i++;
             i < count && pieces[i].host.offset - (run.offset + run.length) < RK_SPAN_ALIGNMENT;
             i++) {
            run.length = pieces[i].host.offset + pieces[i].host.length - run.offset;
        }
        rk_pinned unneeded;
        RK_TRY(rk_gpu_pin(world, run, &unneeded));
    }
    return REKNIT_OK;
}

static reknit_status take(copier *self, const rk_gpu_piece *pieces, size_t count) {
    reknit_world *world = self->world;
    const rk_device *device = self->device;
    RK_TRY(pin_pieces(world, pieces, count));
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && pieces[end].stream == pieces[first].stream) {
            end++;
        }
        RK_TRY(take_pieces(self, pieces + first, end - first));
    }
    for (size_t i = 0; i < self->count; i++) {
        RK_TRY(to_host(self, self->later[i], device->previous));
    }
    return RK_CUDA(&device->cuda, &world->error, cuEventRecord, device->previous_on_host,
                   device->previous);
}

reknit_status rk_gpu_copy_previous(reknit_world *world, const rk_gpu_piece *pieces, size_t count,
                                   const rk_resident_buffers *room) {
    if (!world->gpu) {
        RK_TRY(rk_gpu_open(world, pieces->buffer));
    }
    copier self = {.world = world, .device = &world->gpu->device, .room = room};
    RK_TRY(rk_device_enter(self.device, &world->error));
    reknit_status status = take(&self, pieces, count);
    free(self.later);
    return rk_device_leave(self.device, status, &world->error);
}

reknit_status rk_gpu_await_previous(reknit_world *world) {
    if (!world->gpu) {
        return REKNIT_OK;
    }
    const rk_device *device = &world->gpu->device;
    RK_TRY(rk_device_enter(device, &world->error));
    return rk_device_leave(
        device, RK_CUDA(&device->cuda, &world->error, cuStreamSynchronize, device->previous),
        &world->error);
}
