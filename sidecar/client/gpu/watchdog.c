#include "client/gpu/watchdog.h"

#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/gpu/wait.h"

enum {
    POLL_MS = 10
};

/* Relaxed, here and below: nothing is read on the strength of these. */
static bool is_discarded(const rk_watched_comm *comm) {
    const rk_gpu *gpu = comm->gpu;
    const _Atomic uint64_t *discarded =
        &gpu->world->calls.queue->nccl_control.discarded[comm - gpu->comms];
    return comm->number <= atomic_load_explicit(discarded, memory_order_relaxed);
}

static void request_abort(rk_watched_comm *comm) {
    atomic_store_explicit(&comm->abort_requested, true, memory_order_relaxed);
}

static bool is_due(const rk_watched_comm *comm) {
    return atomic_load_explicit(&comm->abort_requested, memory_order_relaxed) ||
           is_discarded(comm) || rk_gpu_is_over(comm->gpu);
}

typedef struct {
    const rk_queue *queue;
    sem_t returned;
} abort_timer;

/* A lost trainer is replaced in seconds, while a stuck one would stop the job. No exit handler
 * runs, as those of NCCL and CUDA would wait for the same thing. */
static void *exit_if_overdue(void *argument) {
    abort_timer *timer = argument;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += RK_ABORT_TIMEOUT_S;
    if (TEMP_FAILURE_RETRY(sem_timedwait(&timer->returned, &deadline)) != 0 &&
        atomic_load_explicit(&timer->queue->ended, memory_order_relaxed) != REKNIT_FINISHED) {
        dprintf(STDERR_FILENO,
                "reknit: NCCL's abort has not returned in %d s, so this trainer must start again\n",
                RK_ABORT_TIMEOUT_S);
        _exit(REKNIT_EXIT_RESTART);
    }
    return NULL;
}

static reknit_status abort_in_time(rk_watched_comm *comm) {
    abort_timer timer = {.queue = comm->gpu->world->calls.queue};
    sem_init(&timer.returned, 0, 0);
    pthread_t thread;
    bool timed = pthread_create(&thread, NULL, exit_if_overdue, &timer) == 0;
    reknit_status status = rk_communicator_abort(&comm->communicator, &comm->error);
    sem_post(&timer.returned);
    if (timed) {
        pthread_join(thread, NULL);
    }
    sem_destroy(&timer.returned);
    return status;
}

/* An abort ends by selecting its thread's earlier device. Without a context that would be GPU 0,
 * where every process of the node would then make one. It is entered before a kernel can hang. */
static void *watch(void *argument) {
    rk_watched_comm *comm = argument;
    const rk_device *device = &comm->gpu->device;
    reknit_status entered = rk_device_enter(device, &comm->error);
    reknit_status ready =
        entered == REKNIT_OK ? rk_device_allow_captures(device, &comm->error) : entered;
    pthread_barrier_wait(&comm->watching);
    while (!is_due(comm)) {
        rk_sleep_ms(POLL_MS);
    }
    reknit_status aborted = abort_in_time(comm);
    comm->aborted = ready == REKNIT_OK ? rk_device_leave(device, aborted, &comm->error) : ready;
    return NULL;
}

reknit_status rk_watchdog_start(rk_watched_comm *comm, uint64_t number, rk_error *error) {
    comm->number = number;
    atomic_store_explicit(&comm->abort_requested, false, memory_order_relaxed);
    if (pthread_create(&comm->watchdog, NULL, watch, comm) == 0) {
        pthread_barrier_wait(&comm->watching);
        return REKNIT_OK;
    }
    comm->number = 0;
    comm->aborted = abort_in_time(comm);
    return RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
}

reknit_status rk_watchdog_abort(rk_watched_comm *comm, rk_error *error) {
    if (comm->number == 0) {
        return REKNIT_OK;
    }
    request_abort(comm);
    pthread_join(comm->watchdog, NULL);
    comm->number = 0;
    /* After a failure its kernels may never end. */
    return comm->aborted == REKNIT_OK ? REKNIT_OK
                                      : RK_FAIL(error, REKNIT_SYSTEM, "%s", comm->error.text);
}

reknit_status rk_watchdogs_reap(rk_gpu *gpu, bool all, rk_error *error) {
    for (size_t i = 0; all && i < RK_COUNT(gpu->comms); i++) {
        request_abort(&gpu->comms[i]);
    }
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < RK_COUNT(gpu->comms); i++) {
        rk_watched_comm *comm = &gpu->comms[i];
        if ((all || is_discarded(comm)) && rk_watchdog_abort(comm, error) != REKNIT_OK) {
            status = REKNIT_SYSTEM;
        }
    }
    return status;
}
