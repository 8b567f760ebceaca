#include "client/gpu/resident.h"

#include <sys/eventfd.h>

#include "client/gpu/wait.h"

static const rk_device_call *call_at(const rk_gpu *gpu, uint64_t call) {
    return &gpu->device_calls[call % RK_QUEUE_SLOTS];
}

reknit_status rk_resident_begin(rk_gpu *gpu, const rk_command *command, rk_error *error) {
    rk_resident_run *run = &gpu->resident;
    rk_device *device = &gpu->device;
    if (run->communicator != command->communicator) {
        *run = (rk_resident_run){.communicator = command->communicator};
        /* Set-up and the communicator's test have made it larger than a step needs. */
        RK_TRY(rk_device_free_scratch(device, error));
    }
    if (run->failed) {
        *error = run->failure;
        return REKNIT_UNAVAILABLE;
    }
    run->launched = RK_MAX(run->launched, command->call);
    run->finished = RK_MAX(run->finished, command->call);
    run->serial = gpu->command_serial;
    /* The previous weights pass through these calls' buffers on their way to the host. */
    return RK_CUDA(&device->cuda, error, cuStreamWaitEvent, device->work, device->previous_on_host,
                   0);
}

static reknit_status launch_next(rk_gpu *gpu, rk_error *error) {
    const rk_device *device = &gpu->device;
    const rk_device_call *call = call_at(gpu, gpu->resident.launched);
    RK_TRY(RK_CUDA(&device->cuda, error, cuStreamWaitEvent, device->work, call->ready, 0));
    gpu->resident.is_launching = true;
    return rk_communicator_launch(&gpu->comms[0].communicator, &call->signature, 0,
                                  (const void *)(uintptr_t)call->send,
                                  (void *)(uintptr_t)call->recv, device->work, error);
}

static reknit_status poll_calls(rk_gpu *gpu, bool *moved, rk_error *error) {
    rk_resident_run *run = &gpu->resident;
    const rk_device *device = &gpu->device;
    uint64_t ended = run->finished;
    for (bool done = true; done && ended < run->launched; ended += done) {
        CUresult answer = device->cuda.cuEventQuery(call_at(gpu, ended)->done);
        RK_TRY(rk_device_progress(device, answer, &done, error));
    }
    /* After the events, as a kernel that fails or is aborted also ends. */
    bool ready = false;
    RK_TRY(rk_communicator_poll(&gpu->comms[0].communicator, &ready, error));
    *moved |= ended > run->finished;
    run->finished = ended;
    if (!run->is_launching || !ready) {
        return REKNIT_OK;
    }
    run->is_launching = false;
    *moved = true;
    return RK_CUDA(&device->cuda, error, cuEventRecord, call_at(gpu, run->launched++)->done,
                   device->work);
}

static reknit_status launch_and_poll(rk_gpu *gpu, uint64_t end, bool *moved, rk_error *error) {
    const rk_resident_run *run = &gpu->resident;
    if (!run->is_launching && run->launched < end) {
        RK_TRY(launch_next(gpu, error));
        *moved = true;
    }
    return run->finished < end ? poll_calls(gpu, moved, error) : REKNIT_OK;
}

static bool change(_Atomic uint64_t *word, uint64_t value) {
    /* Release: pairs with the sidecar's acquire. */
    return atomic_exchange_explicit(word, value, memory_order_release) != value;
}

static void report(const rk_gpu *gpu, uint64_t awaited) {
    const rk_resident_run *run = &gpu->resident;
    rk_nccl_control *control = rk_gpu_nccl_control(gpu);
    bool changed = change(&control->finished, run->finished);
    changed |= change(&control->awaited, awaited);
    changed |= change(&control->running, run->serial);
    if (changed && awaited > gpu->world->calls.completed && run->finished >= awaited) {
        eventfd_write(gpu->world->calls.wake_sidecar, 1);
    }
}

reknit_status rk_resident_advance(rk_gpu *gpu, bool *moved, rk_error *error) {
    reknit_world *world = gpu->world;
    const rk_queue_client *calls = &world->calls;
    rk_resident_run *run = &gpu->resident;
    if (run->serial != gpu->command_serial || run->serial == 0 || rk_gpu_is_withdrawn(gpu)) {
        return REKNIT_OK;
    }
    uint64_t end = RK_MAX(run->launched, calls->completed);
    while (end < calls->started && calls->destinations[end % RK_QUEUE_SLOTS].resident) {
        end++;
    }
    /* Another kind of call cannot run until these are complete, so it waits for them too. */
    uint64_t awaited = end < calls->started ? end : calls->awaited;
    pthread_mutex_unlock(&world->lock);
    reknit_status status = launch_and_poll(gpu, end, moved, error);
    pthread_mutex_lock(&world->lock);
    if (status == REKNIT_OK) {
        report(gpu, awaited);
        return REKNIT_OK;
    }
    run->serial = 0;
    if (status == REKNIT_INTERRUPTED) {
        return REKNIT_OK; /* the sidecar has had the communicator aborted */
    }
    run->failed = true;
    run->failure = *error;
    return status;
}

bool rk_resident_has_result(const rk_gpu *gpu, uint64_t call) {
    return call_at(gpu, call)->is_borrowed || call < gpu->resident.finished;
}
