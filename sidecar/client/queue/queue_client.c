#include "client/queue/queue_client.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/queue/connection.h"
#include "shm/checksum.h"

void rk_queue_client_init(rk_queue_client *calls) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&calls->watcher_back, &attributes);
    pthread_condattr_destroy(&attributes);
}

void rk_queue_client_free(rk_queue_client *calls) {
    if (calls->queue) {
        close(calls->wake_sidecar);
        close(calls->wake_trainer);
    }
    pthread_cond_destroy(&calls->watcher_back);
}

bool rk_queue_client_is_empty(const rk_queue_client *calls) {
    return calls->started == calls->completed;
}

bool rk_queue_client_is_full(const rk_queue_client *calls) {
    return calls->started - calls->completed == RK_QUEUE_SLOTS;
}

static void store_and_wake(rk_queue_client *calls, _Atomic uint64_t *counter, uint64_t value) {
    /* Release: the sidecar's acquire of this counter sees all that was written or read before. */
    atomic_store_explicit(counter, value, memory_order_release);
    /* Pairs with the sidecar's fence before it sleeps: it sees the counter, or we see its word. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&calls->queue->sidecar_asleep, memory_order_relaxed)) {
        eventfd_write(calls->wake_sidecar, 1);
    }
}

static bool needs_input_first(const rk_destination *to) {
    return to->on_device && !to->resident;
}

/* Publishes the calls from `ticket` on, as far as the first that must wait for the device. */
static void publish_from(rk_queue_client *calls, reknit_ticket ticket) {
    while (ticket <= calls->started &&
           !needs_input_first(&calls->destinations[(ticket - 1) % RK_QUEUE_SLOTS])) {
        ticket++;
    }
    calls->held = ticket <= calls->started ? ticket : 0;
    store_and_wake(calls, &calls->queue->published, ticket - 1);
}

void rk_queue_client_release_held(rk_queue_client *calls) {
    publish_from(calls, calls->held + 1);
}

reknit_ticket rk_queue_client_publish(rk_queue_client *calls, rk_request *request,
                                      const rk_destination *destination) {
    RK_ASSERT(!rk_queue_client_is_full(calls));
    size_t index = calls->started % RK_QUEUE_SLOTS;
    rk_queue_slot *slot = &calls->queue->slots[index];
    request->by_nccl = destination->by_nccl;
    request->wants_partial_result = destination->copies_early;
    request->checksum = rk_checksum_request(calls->queue, calls->started, request);
    memcpy(&slot->request, request, sizeof *request); /* padding and all */
    /* Relaxed: `published` releases it. */
    atomic_store_explicit(&slot->partial_result.attempt, 0, memory_order_relaxed);
    calls->destinations[index] = *destination;
    calls->started++;
    if (destination->on_device) {
        calls->last_on_device = calls->started;
    }
    if (!calls->held) {
        publish_from(calls, calls->started);
    }
    return calls->started;
}

void rk_queue_client_mark_consumed(rk_queue_client *calls) {
    store_and_wake(calls, &calls->queue->consumed, calls->completed);
}

/* Relaxed: it only ends a wait, after which the caller reads both again. */
static bool has_changed(const rk_queue *queue, uint64_t seen) {
    return atomic_load_explicit(&queue->completed, memory_order_relaxed) != seen ||
           atomic_load_explicit(&queue->ended, memory_order_relaxed) != REKNIT_OK;
}

bool rk_queue_client_spin(const rk_queue_client *calls, uint64_t seen) {
    const rk_queue *queue = calls->queue;
    int64_t until = rk_now_us() + RK_SPIN_US;
    while (!has_changed(queue, seen)) {
        if (rk_now_us() >= until) {
            return false;
        }
        sched_yield();
    }
    return true;
}

reknit_status rk_queue_client_sleep(const rk_queue_client *calls, int socket, uint64_t seen,
                                    int64_t deadline, rk_error *error) {
    rk_queue *queue = calls->queue;
    struct pollfd fds[] = {{.fd = calls->wake_trainer, .events = POLLIN},
                           {.fd = socket, .events = POLLRDHUP}};
    atomic_store_explicit(&queue->trainer_asleep, 1, memory_order_relaxed);
    /* Pairs with the sidecar's fence after its stores: we see them, or it sees our word. */
    atomic_thread_fence(memory_order_seq_cst);
    reknit_status status = REKNIT_OK;
    if (!has_changed(queue, seen)) {
        status = rk_wait_poll(fds, RK_COUNT(fds), deadline, error);
    }
    /* Relaxed: a stale word costs the sidecar one needless write. */
    atomic_store_explicit(&queue->trainer_asleep, 0, memory_order_relaxed);
    if (fds[0].revents & POLLIN) {
        eventfd_t wakes;
        eventfd_read(calls->wake_trainer, &wakes);
    }
    if (fds[1].revents || (fds[0].revents & ~POLLIN)) {
        return REKNIT_UNAVAILABLE;
    }
    return status;
}

/* Damage to a counter or an `asleep` word could leave each side waiting for the other. */
void rk_queue_client_republish(rk_queue_client *calls) {
    store_and_wake(calls, &calls->queue->published, calls->held ? calls->held - 1 : calls->started);
    eventfd_write(calls->wake_sidecar, 1);
}
