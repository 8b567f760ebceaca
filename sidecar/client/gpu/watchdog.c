/* Aborts communicators, and needs no call of CUDA's for that, nor the world's lock.
 *
 * While a kernel hangs on a dead peer, a thread of the user's may wait for the GPU, in cudaFree
 * say, and hold a lock that the pump needs to poll its stream. Only an abort ends that. Each
 * communicator has a thread of its own, as one abort may wait for another's kernel, or for a
 * neighbour's abort. While a start or a launch is in progress the pump polls only NCCL, so it
 * cannot be held up, and aborts that communicator itself. */
#include <time.h>

#include "client/gpu/state.h"

enum {
    LOOK_EVERY_NS = 10 * 1000 * 1000
};

/* Relaxed, here and below: nothing is read on the strength of these. */
static bool is_discarded(const rk_berth *berth) {
    const rk_gpu *gpu = berth->gpu;
    const _Atomic uint64_t *discarded =
        &gpu->world->calls.queue->nccl_control.discarded[berth - gpu->berths];
    return berth->number <= atomic_load_explicit(discarded, memory_order_relaxed);
}

static void doom(rk_berth *berth) {
    atomic_store_explicit(&berth->doomed, true, memory_order_relaxed);
}

static bool is_due(const rk_berth *berth) {
    return atomic_load_explicit(&berth->doomed, memory_order_relaxed) || is_discarded(berth) ||
           rk_gpu_is_over(berth->gpu);
}

/* An abort ends by selecting its thread's earlier device. Without a context that would be GPU 0,
 * where every process of the node would then make one. It is entered before a kernel can hang. */
static void *watch(void *argument) {
    rk_berth *berth = argument;
    const rk_device *device = &berth->gpu->device;
    reknit_status entered = rk_device_enter(device, &berth->error);
    pthread_barrier_wait(&berth->on_watch);
    while (!is_due(berth) || !rk_communicator_close(&berth->communicator)) {
        nanosleep(&(struct timespec){.tv_nsec = LOOK_EVERY_NS}, NULL);
    }
    reknit_status aborted = rk_communicator_abort(&berth->communicator, &berth->error);
    berth->aborted =
        entered == REKNIT_OK ? rk_device_leave(device, aborted, &berth->error) : entered;
    return NULL;
}

reknit_status rk_watchdog_start(rk_berth *berth, uint64_t number, rk_error *error) {
    berth->number = number;
    atomic_store_explicit(&berth->doomed, false, memory_order_relaxed);
    if (pthread_create(&berth->watchdog, NULL, watch, berth) == 0) {
        pthread_barrier_wait(&berth->on_watch);
        return REKNIT_OK;
    }
    berth->number = 0;
    berth->aborted = rk_communicator_abort(&berth->communicator, &berth->error);
    return RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
}

reknit_status rk_watchdog_abort(rk_berth *berth, rk_error *error) {
    if (berth->number == 0) {
        return REKNIT_OK;
    }
    doom(berth);
    rk_communicator *communicator = &berth->communicator;
    reknit_status own = rk_communicator_close(communicator)
                            ? REKNIT_OK
                            : rk_communicator_abort(communicator, error);
    pthread_join(berth->watchdog, NULL);
    berth->number = 0;
    /* After a failure its kernels may never end. */
    if (own != REKNIT_OK) {
        return REKNIT_SYSTEM;
    }
    return berth->aborted == REKNIT_OK ? REKNIT_OK
                                       : RK_FAIL(error, REKNIT_SYSTEM, "%s", berth->error.text);
}

reknit_status rk_watchdogs_reap(rk_gpu *gpu, bool all, rk_error *error) {
    for (size_t i = 0; all && i < RK_COUNT(gpu->berths); i++) {
        doom(&gpu->berths[i]);
    }
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < RK_COUNT(gpu->berths); i++) {
        rk_berth *berth = &gpu->berths[i];
        if ((all || is_discarded(berth)) && rk_watchdog_abort(berth, error) != REKNIT_OK) {
            status = REKNIT_SYSTEM;
        }
    }
    return status;
}
