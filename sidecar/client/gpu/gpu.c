#include <stdlib.h>
#include <time.h>

#include "base/memory.h"
#include "client/gpu/nccl_environment.h"
#include "client/gpu/progress_thread.h"
#include "client/gpu/watchdog.h"

reknit_status rk_gpu_require_nccl(reknit_world *world) {
    rk_cuda cuda;
    rk_nccl nccl;
    rk_error why;
    if (rk_cuda_load(&cuda, &why) == REKNIT_OK && rk_nccl_load(&nccl, &why) == REKNIT_OK) {
        return REKNIT_OK;
    }
    rk_error_prefix(&why, "the transport setting is nccl, and this worker cannot use NCCL");
    rk_packet packet = {.kind = RK_PACKET_EXITED, .rank = world->join_request.rank, .value = 1};
    memcpy(packet.text, why.text, sizeof why.text);
    RK_TRY(rk_channel_send(world->connection.fd, &packet, &world->error));
    reknit_status status =
        rk_connection_receive(&world->connection, RK_NO_DEADLINE, &packet, &world->error);
    bool job_failed = status == REKNIT_OK && packet.status == REKNIT_FAILED;
    return RK_FAIL(&world->error, REKNIT_FAILED, "%s", job_failed ? packet.text : why.text);
}

static reknit_status set_up(rk_gpu *gpu, const void *buffer, rk_error *error) {
    reknit_world *world = gpu->world;
    rk_device *device = &gpu->device;
    if (rk_cuda_load(&device->cuda, error) != REKNIT_OK) {
        rk_error_prefix(error, "device buffers need NVIDIA's driver");
        return REKNIT_INVALID;
    }
    RK_TRY(world->uses_nccl ? rk_nccl_check_variables(error) : REKNIT_OK);
    RK_TRY(RK_CUDA(&device->cuda, error, cuInit, 0));
    RK_TRY(rk_device_locate(&device->cuda, buffer, &device->ordinal, error));
    RK_TRY(rk_device_open(device, error));
    RK_TRY(rk_device_enter(device, error));
    RK_TRY(rk_device_leave(device, rk_device_refuse_host_memory(device, buffer, error), error));
    rk_error unneeded;
    gpu->has_nccl = world->uses_nccl && rk_nccl_load(&gpu->nccl, &unneeded) == REKNIT_OK;
    world->calls.queue->nccl_control.lacks_nccl = !gpu->has_nccl;
    return rk_progress_thread_start(gpu, error);
}

reknit_status rk_gpu_open(reknit_world *world, const void *buffer) {
    rk_gpu *gpu = rk_allocate(1, sizeof *gpu);
    gpu->world = world;
    pthread_mutex_init(&gpu->join_lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&gpu->wanted, &attributes);
    pthread_condattr_destroy(&attributes);
    for (size_t i = 0; i < RK_COUNT(gpu->comms); i++) {
        gpu->comms[i].gpu = gpu;
        gpu->comms[i].communicator.nccl = &gpu->nccl;
        pthread_mutex_init(&gpu->comms[i].communicator.lock, NULL);
        pthread_barrier_init(&gpu->comms[i].watching, NULL, 2);
    }
    reknit_status status = set_up(gpu, buffer, &world->error);
    if (status == REKNIT_OK) {
        world->gpu = gpu;
    } else {
        rk_gpu_close(gpu);
    }
    return status;
}

reknit_status rk_gpu_allow_captures(reknit_world *world) {
    if (!world->gpu) {
        return REKNIT_OK;
    }
    const rk_device *device = &world->gpu->device;
    RK_TRY(rk_device_enter(device, &world->error));
    return rk_device_leave(device, rk_device_allow_captures(device, &world->error), &world->error);
}

static void join_thread(rk_gpu *gpu) {
    pthread_mutex_lock(&gpu->world->lock);
    /* Relaxed: it only ends the thread's waits, and the join orders the rest. */
    atomic_store_explicit(&gpu->stopping, true, memory_order_relaxed);
    pthread_cond_signal(&gpu->wanted);
    pthread_mutex_unlock(&gpu->world->lock);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += gpu->overdue ? 0 : RK_ABORT_TIMEOUT_S;
    gpu->has_thread = gpu->overdue =
        pthread_timedjoin_np(gpu->progress_thread, NULL, &deadline) != 0;
}

bool rk_gpu_stop(rk_gpu *gpu) {
    if (!gpu) {
        return true;
    }
    pthread_mutex_lock(&gpu->join_lock);
    if (gpu->has_thread) {
        join_thread(gpu);
    }
    bool stopped = !gpu->has_thread;
    pthread_mutex_unlock(&gpu->join_lock);
    return stopped;
}

bool rk_gpu_close(rk_gpu *gpu) {
    if (!gpu || !rk_gpu_stop(gpu)) {
        return !gpu;
    }
    /* There is nobody left to tell of a failure, after which the driver frees the rest at exit. */
    rk_error error;
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < RK_QUEUE_SLOTS && status == REKNIT_OK; i++) {
        const rk_device_call *call = &gpu->device_calls[i];
        status = rk_device_free_event(&gpu->device, call->ready, &error);
        status =
            status == REKNIT_OK ? rk_device_free_event(&gpu->device, call->done, &error) : status;
    }
    status = status == REKNIT_OK ? rk_device_close(&gpu->device, &error) : status;
    (void)status;
    for (size_t i = 0; i < RK_COUNT(gpu->comms); i++) {
        pthread_mutex_destroy(&gpu->comms[i].communicator.lock);
        pthread_barrier_destroy(&gpu->comms[i].watching);
    }
    pthread_cond_destroy(&gpu->wanted);
    pthread_mutex_destroy(&gpu->join_lock);
    free(gpu->unpinned_result);
    free(gpu);
    return true;
}
