#include <signal.h>
#include <stdlib.h>

#include "base/memory.h"
#include "client/gpu/state.h"

reknit_status rk_gpu_require_nccl(reknit_world *world) {
    rk_cuda cuda;
    rk_nccl nccl;
    rk_error why;
    if (rk_cuda_load(&cuda, &why) == REKNIT_OK && rk_nccl_load(&nccl, &why) == REKNIT_OK) {
        return REKNIT_OK;
    }
    rk_error_prefix(&why, "the transport setting is nccl, and this worker cannot use NCCL");
    rk_packet note = {.kind = RK_PACKET_EXITED, .rank = world->join_request.rank, .value = 1};
    memcpy(note.text, why.text, sizeof why.text);
    RK_TRY(rk_channel_send(world->connection.fd, &note, &world->error));
    reknit_status status =
        rk_connection_receive(&world->connection, RK_NO_DEADLINE, &note, &world->error);
    bool job_failed = status == REKNIT_OK && note.status == REKNIT_FAILED;
    return RK_FAIL(&world->error, REKNIT_FAILED, "%s", job_failed ? note.text : why.text);
}

/* The user's signals are not for this thread. */
static reknit_status start_pump(rk_gpu *gpu, rk_error *error) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    gpu->has_pump = pthread_create(&gpu->pump, NULL, rk_pump_run, gpu) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return gpu->has_pump ? REKNIT_OK : RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
}

static reknit_status set_up(rk_gpu *gpu, const void *buffer, rk_error *error) {
    reknit_world *world = gpu->world;
    rk_device *device = &gpu->device;
    if (rk_cuda_load(&device->cuda, error) != REKNIT_OK) {
        rk_error_prefix(error, "device buffers need NVIDIA's driver");
        return REKNIT_INVALID;
    }
    RK_TRY(RK_CUDA(&device->cuda, error, cuInit, 0));
    RK_TRY(rk_device_locate(&device->cuda, buffer, &device->ordinal, error));
    RK_TRY(rk_device_open(device, error));
    rk_error unneeded;
    gpu->has_nccl = world->uses_nccl && rk_nccl_load(&gpu->nccl, &unneeded) == REKNIT_OK;
    world->calls.queue->nccl_control.lacks_nccl = !gpu->has_nccl;
    return start_pump(gpu, error);
}

static reknit_status open_gpu(reknit_world *world, const void *buffer) {
    rk_gpu *gpu = rk_allocate(1, sizeof *gpu);
    gpu->world = world;
    pthread_cond_init(&gpu->wanted, NULL);
    for (size_t i = 0; i < RK_COUNT(gpu->berths); i++) {
        gpu->berths[i].gpu = gpu;
        gpu->berths[i].communicator.nccl = &gpu->nccl;
        pthread_mutex_init(&gpu->berths[i].communicator.lock, NULL);
        pthread_barrier_init(&gpu->berths[i].on_watch, NULL, 2);
    }
    reknit_status status = set_up(gpu, buffer, &world->error);
    if (status == REKNIT_OK) {
        world->gpu = gpu;
    } else {
        rk_gpu_close(gpu);
    }
    return status;
}

void rk_gpu_close(rk_gpu *gpu) {
    if (!gpu) {
        return;
    }
    if (gpu->has_pump) {
        pthread_mutex_lock(&gpu->world->lock);
        /* Relaxed: it only ends the pump's waits, and the join orders the rest. */
        atomic_store_explicit(&gpu->closing, true, memory_order_relaxed);
        pthread_cond_signal(&gpu->wanted);
        pthread_mutex_unlock(&gpu->world->lock);
        pthread_join(gpu->pump, NULL);
    }
    /* There is nobody left to tell of a failure, after which the driver frees the rest at exit. */
    rk_error error;
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < RK_QUEUE_SLOTS && status == REKNIT_OK; i++) {
        if (gpu->passages[i].ready) {
            status = RK_CUDA(&gpu->device.cuda, &error, cuEventDestroy_v2, gpu->passages[i].ready);
        }
    }
    status = status == REKNIT_OK ? rk_device_close(&gpu->device, &error) : status;
    (void)status;
    for (size_t i = 0; i < RK_COUNT(gpu->berths); i++) {
        pthread_mutex_destroy(&gpu->berths[i].communicator.lock);
        pthread_barrier_destroy(&gpu->berths[i].on_watch);
    }
    pthread_cond_destroy(&gpu->wanted);
    free(gpu);
}

static reknit_status check_buffer(reknit_world *world, const void *buffer, size_t length) {
    if (length == 0) {
        return REKNIT_OK;
    }
    if (!world->gpu) {
        return open_gpu(world, buffer);
    }
    const rk_device *device = &world->gpu->device;
    int ordinal = 0;
    RK_TRY(rk_device_locate(&device->cuda, buffer, &ordinal, &world->error));
    if (ordinal != device->ordinal) {
        return RK_FAIL(&world->error, REKNIT_INVALID,
                       "a buffer is on GPU %d, and this process uses GPU %d: run one process for "
                       "each GPU",
                       ordinal, device->ordinal);
    }
    return REKNIT_OK;
}

static bool would_go_as_messages(const rk_destination *to) {
    return to->among->id || rk_call_is_addressed(to->signature.kind);
}

static bool has_even_blocks(const rk_call *call) {
    bool even = true;
    for (uint32_t rank = 1; call->lengths && rank < call->destination.among->size; rank++) {
        even &= call->lengths[rank] == call->lengths[0];
    }
    return even;
}

/* Only a group's own collectives come in the same order on all its members. */
static bool follows_other_calls(const rk_queue_client *calls, const reknit_group *among) {
    bool follows = false;
    for (uint64_t call = calls->completed; call < calls->started; call++) {
        const rk_destination *earlier = &calls->destinations[call % RK_QUEUE_SLOTS];
        follows |= earlier->among != among || rk_call_is_paired(earlier->signature.kind);
    }
    return follows;
}

/* Uneven blocks are not in the signature, so only messages would show that ranks differ in them. */
static rk_nccl_mode choose_steering(const reknit_world *world, const rk_call *call) {
    const rk_destination *to = &call->destination;
    if (!world->uses_nccl || !rk_communicator_carries(&to->signature)) {
        return RK_NOT_BY_NCCL;
    }
    if (!would_go_as_messages(to)) {
        return RK_BY_NCCL;
    }
    if (to->among->size == 1 || !has_even_blocks(call)) {
        return RK_NOT_BY_NCCL;
    }
    return to->among->id && follows_other_calls(&world->calls, to->among) ? RK_BY_NCCL_OR_STAGED
                                                                          : RK_BY_NCCL;
}

/* All that can be refused, for a bad stream say, comes before the call exists. */
static reknit_status prepare(rk_gpu *gpu, rk_passage *passage, const rk_call *call, rk_span span) {
    reknit_world *world = gpu->world;
    rk_device *device = &gpu->device;
    const rk_destination *to = &call->destination;
    bool scatters = to->signature.kind == RK_CALL_REDUCE_SCATTER;
    uint8_t *arena = world->input.bytes;
    RK_TRY(
        rk_device_pin(device, arena + RK_INPUT_START, arena + world->arena.granted, &world->error));
    *passage = (rk_passage){.signature = to->signature,
                            .send = call->input.length ? (uintptr_t)call->input.bytes : 0,
                            .send_length = call->input.length,
                            .recv = (uintptr_t)to->recv,
                            .recv_length = to->length,
                            .among = would_go_as_messages(to) ? to->among : NULL,
                            .recv_offset = scatters ? to->length * to->among->rank : 0,
                            .span = {arena + span.offset, device->pins},
                            .ready = passage->ready};
    if (!passage->ready) {
        RK_TRY(RK_CUDA(&device->cuda, &world->error, cuEventCreate, &passage->ready,
                       CU_EVENT_DISABLE_TIMING));
    }
    return RK_CUDA(&device->cuda, &world->error, cuEventRecord, passage->ready, call->stream);
}

/* On a stream of its own, so that the user's next kernels need not wait for the copy. */
static reknit_status stage(const rk_device *device, const rk_passage *passage, rk_error *error) {
    RK_TRY(RK_CUDA(&device->cuda, error, cuStreamWaitEvent, device->inbound, passage->ready, 0));
    RK_TRY(rk_device_copy(device, RK_TO_HOST, passage->span, passage->send, passage->send_length,
                          device->inbound, error));
    return RK_CUDA(&device->cuda, error, cuEventRecord, passage->ready, device->inbound);
}

static reknit_status pass_on(rk_gpu *gpu, const rk_call *call, rk_span span, rk_publisher *publish,
                             reknit_ticket *ticket) {
    reknit_world *world = gpu->world;
    const rk_destination *to = &call->destination;
    rk_passage *passage = &gpu->passages[world->calls.started % RK_QUEUE_SLOTS];
    RK_TRY(prepare(gpu, passage, call, span));
    rk_nccl_mode steered = choose_steering(world, call);
    rk_call stand_in = *call;
    stand_in.input.bytes = stand_in.destination.recv = passage->span.bytes;
    stand_in.local =
        (rk_input){passage->span.bytes, steered ? RK_MAX(call->input.length, to->length) : 0};
    stand_in.destination.by_nccl = (uint8_t)steered;
    RK_TRY(publish(world, &stand_in, ticket));
    pthread_cond_signal(&gpu->wanted);
    return steered == RK_BY_NCCL ? REKNIT_OK : stage(&gpu->device, passage, &world->error);
}

static reknit_status take_in(reknit_world *world, const rk_call *call, rk_publisher *publish,
                             reknit_ticket *ticket) {
    const rk_destination *to = &call->destination;
    RK_TRY(check_buffer(world, call->input.bytes, call->input.length));
    RK_TRY(check_buffer(world, to->recv, to->length));
    rk_gpu *gpu = world->gpu;
    RK_ASSERT(gpu); /* a call with no bytes is not on the device */
    rk_span span;
    RK_TRY(rk_world_take_input(world, RK_MAX(call->input.length, to->length), &span));
    reknit_status status = rk_device_enter(&gpu->device, &world->error);
    if (status == REKNIT_OK) {
        status = pass_on(gpu, call, span, publish, ticket);
        status = rk_device_leave(&gpu->device, status, &world->error);
    }
    rk_world_retire_input(world, span);
    return status;
}

reknit_status rk_gpu_publish(reknit_world *world, const rk_call *call, rk_publisher *publish,
                             reknit_ticket *ticket) {
    reknit_ticket before = world->calls.started;
    reknit_status status = take_in(world, call, publish, ticket);
    if (status == REKNIT_SYSTEM || (status != REKNIT_OK && world->calls.started > before)) {
        rk_world_end(world, status, world->error.text);
        rk_connection_shut(&world->connection); /* or the others would wait until this one exits */
    }
    return status;
}
