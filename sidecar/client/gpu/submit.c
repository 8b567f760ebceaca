#include "client/gpu/host_memory.h"

static reknit_status check_buffer(reknit_world *world, const void *buffer, size_t length) {
    if (length == 0) {
        return REKNIT_OK;
    }
    const rk_device *device = &world->gpu->device;
    RK_TRY(rk_device_refuse_host_memory(device, buffer, &world->error));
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
static rk_nccl_mode choose_nccl_mode(const reknit_world *world, const rk_call *call) {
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

/* Of a pod's processes, only the first takes the result of the world's call to the journal. */
static bool passes_through_host(const reknit_world *world, const rk_call *call) {
    const rk_destination *to = &call->destination;
    return !to->resident && (to->among->id || world->rank % world->processes == 0 ||
                             !world->gpu->has_nccl || choose_nccl_mode(world, call) != RK_BY_NCCL);
}

/* The others need a span only in case it is staged, and do not pin it. An earlier job's set-up may
 * have staged a reduce-scatter. */
static bool needs_span(const reknit_world *world, const rk_call *call) {
    const rk_destination *to = &call->destination;
    bool may_be_staged =
        !world->all_have_nccl || (would_go_as_messages(to) && world->stage == RK_STAGE_SET_UP);
    return passes_through_host(world, call) || (!to->resident && may_be_staged);
}

/* All that can be refused, for a bad stream say, comes before the call exists. */
static reknit_status prepare(rk_gpu *gpu, rk_device_call *entry, const rk_call *call,
                             rk_span span) {
    reknit_world *world = gpu->world;
    rk_device *device = &gpu->device;
    const rk_destination *to = &call->destination;
    bool scatters = to->signature.kind == RK_CALL_REDUCE_SCATTER;
    rk_pinned host = {span.length ? world->input.bytes + span.offset : NULL, NULL};
    RK_TRY(passes_through_host(world, call) ? rk_gpu_pin(world, span, &host) : REKNIT_OK);
    *entry =
        (rk_device_call){.signature = to->signature,
                         .nccl_mode = choose_nccl_mode(world, call),
                         .resident = to->resident,
                         .send = call->input.length ? (uintptr_t)call->input.bytes : 0,
                         .send_length = call->input.length,
                         .recv = (uintptr_t)to->recv,
                         .recv_length = to->length,
                         .group = to->among->id ? to->among : NULL,
                         .recv_offset = scatters ? to->length * to->among->rank : 0,
                         .span = host,
                         .ready = entry->ready,
                         .done = entry->done,
                         .is_borrowed = to->resident && world->live.source == RK_FROM_TRAINERS};
    RK_TRY(rk_device_make_event(device, &entry->ready, &world->error));
    RK_TRY(to->resident ? rk_device_make_event(device, &entry->done, &world->error) : REKNIT_OK);
    return RK_CUDA(&device->cuda, &world->error, cuEventRecord, entry->ready, call->stream);
}

/* On a stream of its own, so that the user's next kernels need not wait for the copy. */
static reknit_status stage(const rk_device *device, const rk_device_call *entry, rk_error *error) {
    RK_TRY(RK_CUDA(&device->cuda, error, cuStreamWaitEvent, device->inbound, entry->ready, 0));
    RK_TRY(rk_device_copy(device, RK_TO_HOST, entry->span, entry->send, entry->send_length,
                          device->inbound, error));
    return RK_CUDA(&device->cuda, error, cuEventRecord, entry->ready, device->inbound);
}

static reknit_status enqueue(rk_gpu *gpu, const rk_call *call, rk_span span, rk_publisher *publish,
                             reknit_ticket *ticket) {
    reknit_world *world = gpu->world;
    const rk_destination *to = &call->destination;
    rk_device_call *entry = &gpu->device_calls[world->calls.started % RK_QUEUE_SLOTS];
    RK_TRY(prepare(gpu, entry, call, span));
    rk_nccl_mode nccl_mode = entry->nccl_mode;
    rk_call stand_in = *call;
    stand_in.input.bytes = stand_in.destination.recv = entry->span.bytes;
    stand_in.local =
        (rk_input){entry->span.bytes, nccl_mode ? RK_MAX(call->input.length, to->length) : 0};
    if (span.length == 0) {
        stand_in.input = stand_in.local = (rk_input){0};
        stand_in.destination.recv = to->recv;
    }
    stand_in.destination.by_nccl = (uint8_t)nccl_mode;
    RK_TRY(publish(world, &stand_in, ticket));
    pthread_cond_signal(&gpu->wanted);
    return nccl_mode == RK_BY_NCCL ? REKNIT_OK : stage(&gpu->device, entry, &world->error);
}

static reknit_status submit_in_context(rk_gpu *gpu, const rk_call *call, rk_publisher *publish,
                                       reknit_ticket *ticket) {
    reknit_world *world = gpu->world;
    const rk_destination *to = &call->destination;
    RK_TRY(check_buffer(world, call->input.bytes, call->input.length));
    RK_TRY(check_buffer(world, to->recv, to->length));
    RK_TRY(rk_device_refuse_capture(&gpu->device, call->stream, &world->error));
    rk_span span = {0};
    if (needs_span(world, call)) {
        RK_TRY(rk_world_take_input(world, RK_MAX(call->input.length, to->length), &span));
    }
    reknit_status status = enqueue(gpu, call, span, publish, ticket);
    rk_world_retire_input(world, span);
    return status;
}

static reknit_status submit(reknit_world *world, const rk_call *call, rk_publisher *publish,
                            reknit_ticket *ticket) {
    if (!world->gpu) {
        /* A call with no bytes is not on the device. */
        RK_TRY(rk_gpu_open(world, call->input.length ? call->input.bytes : call->destination.recv));
    }
    rk_gpu *gpu = world->gpu;
    RK_TRY(rk_device_enter(&gpu->device, &world->error));
    return rk_device_leave(&gpu->device, submit_in_context(gpu, call, publish, ticket),
                           &world->error);
}

reknit_status rk_gpu_publish(reknit_world *world, const rk_call *call, rk_publisher *publish,
                             reknit_ticket *ticket) {
    reknit_ticket before = world->calls.started;
    reknit_status status = submit(world, call, publish, ticket);
    if (status == REKNIT_SYSTEM || (status != REKNIT_OK && world->calls.started > before)) {
        rk_world_end(world, status, world->error.text);
        rk_connection_shut(&world->connection); /* or the others would wait until this one exits */
    }
    return status;
}
