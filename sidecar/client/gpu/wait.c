#include "client/gpu/wait.h"

#include <sched.h>
#include <time.h>

#include "base/clock.h"

enum {
    LONGEST_SLEEP_US = 2000,
    SLEEPS_PER_WAIT = 16, /* so a sleep adds at most a sixteenth to it */
    /* While the user waits for a call, the GPU is idle for as long as its end goes unseen. */
    AWAITED_SLEEP_US = 50,
    AWAITED_FOR_US = 1000000, /* a longer wait is a pause, or part of a step that is as long */
    DRAIN_TIMEOUT_MS = 60000
};

/* 0 for none. */
static int64_t next_sleep_us(const rk_gpu *gpu) {
    int64_t idle = rk_now_us() - gpu->idle_since_us;
    bool is_urgent = gpu->is_awaited && idle < AWAITED_FOR_US;
    return idle < RK_SPIN_US
               ? 0
               : RK_MIN(idle / SLEEPS_PER_WAIT, is_urgent ? AWAITED_SLEEP_US : LONGEST_SLEEP_US);
}

static void sleep_briefly(const rk_gpu *gpu) {
    int64_t sleep_us = next_sleep_us(gpu);
    if (sleep_us == 0) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = sleep_us * 1000}, NULL);
    }
}

/* Relaxed, here and below: each only ends a wait. */
bool rk_gpu_is_stopping(const rk_gpu *gpu) {
    return atomic_load_explicit(&gpu->stopping, memory_order_relaxed);
}

bool rk_gpu_is_over(const rk_gpu *gpu) {
    const reknit_world *world = gpu->world;
    return rk_gpu_is_stopping(gpu) ||
           atomic_load_explicit(&world->calls.queue->ended, memory_order_relaxed) ||
           rk_connection_has_closed(&world->connection);
}

bool rk_gpu_is_withdrawn(const rk_gpu *gpu) {
    return atomic_load_explicit(&rk_gpu_nccl_control(gpu)->issued, memory_order_relaxed) !=
           gpu->command_serial;
}

reknit_status rk_gpu_back_off(const rk_gpu *gpu) {
    sleep_briefly(gpu);
    return rk_gpu_is_over(gpu) ? REKNIT_INTERRUPTED : REKNIT_OK;
}

reknit_status rk_gpu_back_off_until_wanted(rk_gpu *gpu) {
    pthread_mutex_t *lock = &gpu->world->lock;
    int64_t sleep_us = next_sleep_us(gpu);
    if (sleep_us > 0) {
        int64_t until = rk_now_us() + sleep_us;
        pthread_cond_timedwait(&gpu->wanted, lock,
                               &(struct timespec){until / 1000000, until % 1000000 * 1000});
    }
    pthread_mutex_unlock(lock);
    sched_yield();
    bool is_over = rk_gpu_is_over(gpu);
    pthread_mutex_lock(lock);
    return is_over ? REKNIT_INTERRUPTED : REKNIT_OK;
}

void rk_gpu_await_withdrawal(const rk_gpu *gpu) {
    while (!rk_gpu_is_withdrawn(gpu) && rk_gpu_back_off(gpu) == REKNIT_OK) {
    }
}

reknit_status rk_gpu_drain(rk_gpu *gpu, CUstream stream, rk_error *error) {
    const rk_device *device = &gpu->device;
    int64_t deadline = rk_now_ms() + DRAIN_TIMEOUT_MS;
    gpu->idle_since_us = rk_now_us();
    for (bool idle = false;; sleep_briefly(gpu)) {
        RK_TRY(rk_device_progress(device, device->cuda.cuStreamQuery(stream), &idle, error));
        if (idle) {
            return REKNIT_OK;
        }
        if (rk_now_ms() > deadline) {
            return RK_FAIL(error, REKNIT_SYSTEM, "GPU %d has not finished a copy in %d s",
                           device->ordinal, DRAIN_TIMEOUT_MS / 1000);
        }
    }
}

static reknit_status await_nccl(const rk_gpu *gpu, rk_communicator *communicator, bool and_stream,
                                rk_error *error) {
    const rk_device *device = &gpu->device;
    for (;;) {
        bool idle = true;
        bool ready = false;
        /* The stream first, as a kernel that fails or is aborted also ends. */
        if (and_stream) {
            CUresult answer = device->cuda.cuStreamQuery(device->work);
            RK_TRY(rk_device_progress(device, answer, &idle, error));
        }
        RK_TRY(rk_communicator_poll(communicator, &ready, error));
        if (idle && ready) {
            return REKNIT_OK;
        }
        RK_TRY(rk_gpu_is_withdrawn(gpu) ? REKNIT_INTERRUPTED : rk_gpu_back_off(gpu));
    }
}

reknit_status rk_gpu_await_launch(const rk_gpu *gpu, rk_communicator *communicator,
                                  rk_error *error) {
    return await_nccl(gpu, communicator, false, error);
}

reknit_status rk_gpu_await_kernel(const rk_gpu *gpu, rk_communicator *communicator,
                                  rk_error *error) {
    return await_nccl(gpu, communicator, true, error);
}
