#include "client/gpu/progress_thread.h"

#include <signal.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "client/gpu/group_records.h"
#include "client/gpu/host_memory.h"
#include "client/gpu/nccl_commands.h"
#include "client/gpu/resident.h"
#include "client/gpu/wait.h"
#include "client/gpu/watchdog.h"

/* Publishes the calls whose inputs have become ready. */
static reknit_status publish_ready(rk_gpu *gpu, bool *moved, rk_error *error) {
    rk_queue_client *calls = &gpu->world->calls;
    const rk_device *device = &gpu->device;
    while (calls->held) {
        CUevent event = gpu->device_calls[(calls->held - 1) % RK_QUEUE_SLOTS].ready;
        bool ready = false;
        RK_TRY(rk_device_progress(device, device->cuda.cuEventQuery(event), &ready, error));
        if (!ready) {
            break;
        }
        rk_queue_client_release_held(calls);
        *moved = true;
    }
    return REKNIT_OK;
}

/* Queues the copy of the oldest call's result. If this rank's own run made the journal's entry,
 * the same bytes are on the device already. */
static reknit_status start_delivery(rk_gpu *gpu, rk_error *error) {
    reknit_world *world = gpu->world;
    const rk_device *device = &gpu->device;
    const rk_queue *queue = world->calls.queue;
    size_t index = world->calls.completed % RK_QUEUE_SLOTS;
    const rk_device_call *call = &gpu->device_calls[index];
    if (call->resident) {
        return rk_resident_has_result(gpu, world->calls.completed)
                   ? REKNIT_OK
                   : RK_FAIL(error, REKNIT_RESTART, "this rank has missed a resident result");
    }
    bool has_result = gpu->in_scratch && gpu->in_scratch == queue->nccl_control.kept;
    gpu->in_scratch = 0;
    if (has_result) {
        return RK_CUDA(&device->cuda, error, cuMemcpyDtoDAsync_v2, call->recv,
                       device->scratch + call->recv_offset, call->recv_length, device->work);
    }
    rk_reply reply = queue->slots[index].reply;
    rk_destination to = world->calls.destinations[index];
    if (!call->span.pins) {
        to.recv = gpu->unpinned_result = rk_allocate(1, call->recv_length + 1);
    }
    RK_TRY(rk_world_deliver(world, &reply, &to, error));
    return rk_device_copy(device, RK_TO_DEVICE, call->span, call->recv, call->recv_length,
                          device->work, error);
}

/* Later resident calls may be on the stream, and wait for other ranks. */
static reknit_status finish_delivery(rk_gpu *gpu, uint64_t number, rk_error *error) {
    const rk_device_call *call = &gpu->device_calls[number % RK_QUEUE_SLOTS];
    if (gpu->unpinned_result) {
        RK_TRY(rk_gpu_copy_and_drain(gpu, RK_TO_DEVICE, (rk_pinned){gpu->unpinned_result, NULL},
                                     call->recv, call->recv_length, error));
        free(gpu->unpinned_result);
        gpu->unpinned_result = NULL;
    }
    RK_TRY(call->resident ? REKNIT_OK : rk_gpu_drain(gpu, gpu->device.work, error));
    bool replayed = call->resident ? call->is_borrowed : gpu->commanded != number + 1;
    return replayed ? rk_nccl_reserve_for_replayed(gpu, call, error) : REKNIT_OK;
}

/* Moves the oldest call on, if it is on the device. The lock is released while it waits. */
static reknit_status advance(rk_gpu *gpu, bool *moved, rk_error *error) {
    reknit_world *world = gpu->world;
    rk_queue_client *calls = &world->calls;
    uint64_t call = calls->completed;
    if (call == calls->started || !calls->destinations[call % RK_QUEUE_SLOTS].on_device) {
        return REKNIT_OK;
    }
    /* Acquire: pairs with the sidecar's release, after which the reply and `kept` are whole. */
    bool answered = atomic_load_explicit(&calls->queue->completed, memory_order_acquire) > call;
    rk_command command = {0};
    if (answered) {
        RK_TRY(start_delivery(gpu, error));
    } else if (!rk_nccl_command_take(gpu, call, &command)) {
        return rk_nccl_command_continue(gpu, moved, error);
    }
    pthread_mutex_unlock(&world->lock);
    gpu->idle_since_us = rk_now_us();
    reknit_status status =
        answered ? finish_delivery(gpu, call, error) : rk_nccl_command_run(gpu, &command, error);
    pthread_mutex_lock(&world->lock);
    if (answered && status == REKNIT_OK) {
        calls->delivered_to_device = call + 1;
    }
    *moved = true;
    return status;
}

static reknit_status poll_once(rk_gpu *gpu, rk_error *error) {
    reknit_world *world = gpu->world;
    rk_queue_client *calls = &world->calls;
    bool moved = false;
    gpu->is_awaited = calls->awaited > calls->completed;
    RK_TRY(publish_ready(gpu, &moved, error));
    RK_TRY(advance(gpu, &moved, error));
    rk_world_collect(world);
    /* Another thread may have collected them, which wakes nobody. */
    if (calls->completed > gpu->announced) {
        gpu->announced = calls->completed;
        pthread_cond_broadcast(&calls->watcher_back);
    } else if (!moved) {
        if (rk_gpu_back_off_until_wanted(gpu) != REKNIT_OK) {
            rk_world_hang_up(world);
        }
        return REKNIT_OK;
    }
    gpu->idle_since_us = rk_now_us();
    return REKNIT_OK;
}

static reknit_status serve_calls(rk_gpu *gpu, rk_error *error) {
    reknit_world *world = gpu->world;
    RK_TRY(rk_device_allow_captures(&gpu->device, error));
    while (!rk_gpu_is_stopping(gpu) && world->ended == REKNIT_OK) {
        if (rk_queue_client_awaits_device(&world->calls)) {
            RK_TRY(poll_once(gpu, error));
        } else {
            pthread_cond_broadcast(&world->calls.watcher_back);
            pthread_cond_wait(&gpu->wanted, &world->lock);
            gpu->idle_since_us = rk_now_us();
        }
    }
    return REKNIT_OK;
}

/* So that no kernel or copy outlives the memory that it uses. */
static reknit_status stop(rk_gpu *gpu, rk_error *error) {
    RK_TRY(rk_watchdogs_reap(gpu, true, error));
    RK_TRY(rk_gpu_drain(gpu, gpu->device.previous, error));
    RK_TRY(rk_gpu_drain(gpu, gpu->device.inbound, error));
    RK_TRY(rk_gpu_drain(gpu, gpu->device.work, error));
    return rk_group_records_free(gpu, error);
}

static void *run(void *argument) {
    rk_gpu *gpu = argument;
    reknit_world *world = gpu->world;
    rk_error error;
    pthread_mutex_lock(&world->lock);
    reknit_status entered = rk_device_enter(&gpu->device, &error);
    reknit_status status = entered == REKNIT_OK ? serve_calls(gpu, &error) : entered;
    if (status != REKNIT_OK) {
        rk_world_end(world, status, error.text);
        rk_connection_shut(&world->connection); /* or the others would hang until this one exits */
    }
    pthread_cond_broadcast(&world->calls.watcher_back);
    pthread_mutex_unlock(&world->lock);
    if (entered == REKNIT_OK) {
        /* The world has ended, and its first error is the one that counts. */
        status = rk_device_leave(&gpu->device, stop(gpu, &error), &error);
        (void)status;
    }
    return NULL;
}

/* The user's signals are not for this thread. */
reknit_status rk_progress_thread_start(rk_gpu *gpu, rk_error *error) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    gpu->has_thread = pthread_create(&gpu->progress_thread, NULL, run, gpu) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return gpu->has_thread ? REKNIT_OK : RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
}
