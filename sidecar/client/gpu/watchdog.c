/* Aborts communicators, without a call of CUDA's and without the world's lock.
 *
 * While a kernel hangs on a dead peer, a thread of the user's may wait for the GPU, in cudaFree
 * say, and hold a lock that the pump needs to poll its stream. Only an abort ends that. Each
 * communicator has a thread of its own, as one abort may wait for another's kernel, or for a
 * neighbour's abort. */
#include <time.h>

#include "client/gpu/state.h"

enum {
    LOOK_EVERY_NS = 10 * 1000 * 1000
};

/* Relaxed, here and below: nothing is read on the strength of these. */
static bool is_discarded(const rk_berth *berth) {
    const rk_gpu *gpu = berth->gpu;
    const _Atomic uint64_t *discarded =
        rk_queue_discarded(gpu->world->flight.queue, (uint32_t)(berth - gpu->berths));
    return berth->number <= atomic_load_explicit(discarded, memory_order_relaxed);
}

static void doom(rk_berth *berth) {
    atomic_store_explicit(&berth->doomed, true, memory_order_relaxed);
}

static void *watch(void *argument) {
    rk_berth *berth = argument;
    while (!atomic_load_explicit(&berth->doomed, memory_order_relaxed) && !is_discarded(berth) &&
           !rk_gpu_is_over(berth->gpu)) {
        nanosleep(&(struct timespec){.tv_nsec = LOOK_EVERY_NS}, NULL);
    }
    berth->aborted = rk_communicator_abort(&berth->communicator, &berth->error);
    return NULL;
}

reknit_status rk_watchdog_start(rk_berth *berth, uint64_t number, rk_error *error) {
    berth->number = number;
    atomic_store_explicit(&berth->doomed, false, memory_order_relaxed);
    if (pthread_create(&berth->watchdog, NULL, watch, berth) == 0) {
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
    pthread_join(berth->watchdog, NULL);
    berth->number = 0;
    /* After a failure its kernels may never end. */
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
