#include <sched.h>
#include <time.h>

#include "base/clock.h"
#include "client/gpu/state.h"

enum {
    LONGEST_NAP_US = 2000,
    NAPS_PER_WAIT = 16, /* so a nap adds at most a sixteenth to it */
    DRAIN_PATIENCE_MS = 60000
};

static void nap(const rk_gpu *gpu) {
    int64_t idle = rk_now_us() - gpu->idle_since_us;
    if (idle < RK_SPIN_US) {
        sched_yield();
    } else {
        struct timespec time = {.tv_nsec = RK_MIN(idle / NAPS_PER_WAIT, LONGEST_NAP_US) * 1000};
        nanosleep(&time, NULL);
    }
}

/* Relaxed, here and below: it only ends a wait. */
static bool is_closing(const rk_gpu *gpu) {
    return atomic_load_explicit(&gpu->closing, memory_order_relaxed);
}

bool rk_gpu_is_over(const rk_gpu *gpu) {
    const reknit_world *world = gpu->world;
    return is_closing(gpu) ||
           atomic_load_explicit(&world->calls.queue->ended, memory_order_relaxed) ||
           rk_connection_has_closed(&world->connection);
}

reknit_status rk_pump_rest(rk_gpu *gpu) {
    nap(gpu);
    return rk_gpu_is_over(gpu) ? REKNIT_INTERRUPTED : REKNIT_OK;
}

static reknit_status drain(rk_gpu *gpu, CUstream stream, rk_error *error) {
    const rk_device *device = &gpu->device;
    int64_t deadline = rk_now_ms() + DRAIN_PATIENCE_MS;
    gpu->idle_since_us = rk_now_us();
    for (bool idle = false;; nap(gpu)) {
        RK_TRY(rk_device_progress(device, device->cuda.cuStreamQuery(stream), &idle, error));
        if (idle) {
            return REKNIT_OK;
        }
        if (rk_now_ms() > deadline) {
            return RK_FAIL(error, REKNIT_SYSTEM, "GPU %d has not finished a copy in %d s",
                           device->ordinal, DRAIN_PATIENCE_MS / 1000);
        }
    }
}

reknit_status rk_pump_drain(rk_gpu *gpu, rk_error *error) {
    return drain(gpu, gpu->device.work, error);
}

/* Publishes the calls whose inputs have become ready. */
static reknit_status admit(rk_gpu *gpu, bool *moved, rk_error *error) {
    rk_queue_client *calls = &gpu->world->calls;
    const rk_device *device = &gpu->device;
    while (calls->held) {
        CUevent event = gpu->passages[(calls->held - 1) % RK_QUEUE_SLOTS].ready;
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
    const rk_passage *passage = &gpu->passages[index];
    bool has_result = gpu->in_scratch && gpu->in_scratch == queue->nccl_control.kept;
    gpu->in_scratch = 0;
    if (has_result) {
        return RK_CUDA(&device->cuda, error, cuMemcpyDtoDAsync_v2, passage->recv,
                       device->scratch + passage->recv_offset, passage->recv_length, device->work);
    }
    rk_reply reply = queue->slots[index].reply;
    RK_TRY(rk_world_deliver(world, &reply, &world->calls.destinations[index], error));
    return rk_device_copy(device, RK_TO_DEVICE, passage->span, passage->recv, passage->recv_length,
                          device->work, error);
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
    } else if (!rk_orders_take(gpu, call, &command)) {
        return REKNIT_OK;
    }
    pthread_mutex_unlock(&world->lock);
    gpu->idle_since_us = rk_now_us();
    reknit_status status =
        answered ? rk_pump_drain(gpu, error) : rk_orders_obey(gpu, &command, error);
    pthread_mutex_lock(&world->lock);
    if (answered && status == REKNIT_OK) {
        calls->delivered_to_device = call + 1;
    }
    *moved = true;
    return status;
}

static reknit_status turn(rk_gpu *gpu, rk_error *error) {
    reknit_world *world = gpu->world;
    rk_queue_client *calls = &world->calls;
    bool moved = false;
    RK_TRY(admit(gpu, &moved, error));
    RK_TRY(advance(gpu, &moved, error));
    rk_world_collect(world);
    /* Another thread may have collected them, which wakes nobody. */
    if (calls->completed > gpu->told) {
        gpu->told = calls->completed;
        pthread_cond_broadcast(&calls->watcher_back);
    } else if (!moved) {
        pthread_mutex_unlock(&world->lock);
        reknit_status rested = rk_pump_rest(gpu);
        pthread_mutex_lock(&world->lock);
        if (rested != REKNIT_OK) {
            rk_world_hang_up(world);
        }
        return REKNIT_OK;
    }
    gpu->idle_since_us = rk_now_us();
    return REKNIT_OK;
}

static reknit_status pump(rk_gpu *gpu, rk_error *error) {
    reknit_world *world = gpu->world;
    while (!is_closing(gpu) && world->ended == REKNIT_OK) {
        if (rk_queue_client_awaits_device(&world->calls)) {
            RK_TRY(turn(gpu, error));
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
    RK_TRY(drain(gpu, gpu->device.inbound, error));
    return rk_pump_drain(gpu, error);
}

void *rk_pump_run(void *argument) {
    rk_gpu *gpu = argument;
    reknit_world *world = gpu->world;
    rk_error error;
    pthread_mutex_lock(&world->lock);
    reknit_status entered = rk_device_enter(&gpu->device, &error);
    reknit_status status = entered == REKNIT_OK ? pump(gpu, &error) : entered;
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
