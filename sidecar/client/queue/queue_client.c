#include "client/queue/queue_client.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/copy.h"
#include "client/world.h"
#include "shm/checksum.h"

enum {
    REPUBLISH_MS = 1000
};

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

/* Publishes the calls from `ticket` on, as far as the first that is on the device. */
static void publish_from(rk_queue_client *calls, reknit_ticket ticket) {
    while (ticket <= calls->started &&
           !calls->destinations[(ticket - 1) % RK_QUEUE_SLOTS].on_device) {
        ticket++;
    }
    calls->held = ticket <= calls->started ? ticket : 0;
    store_and_wake(calls, &calls->queue->published, ticket - 1);
}

void rk_queue_client_release_held(rk_queue_client *calls) {
    publish_from(calls, calls->held + 1);
}

reknit_ticket rk_queue_client_publish(reknit_world *world, rk_request *request,
                                      const rk_destination *destination) {
    rk_queue_client *calls = &world->calls;
    RK_ASSERT(!rk_queue_client_is_full(calls));
    size_t index = calls->started % RK_QUEUE_SLOTS;
    rk_queue_slot *slot = &calls->queue->slots[index];
    request->by_nccl = destination->by_nccl;
    request->wants_partial_result = rk_partial_result_suits(world, destination);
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

static bool is_world_collective(const rk_destination *to) {
    unsigned kind = to->signature.kind;
    return !to->among->id && !rk_call_is_paired(kind) && !rk_call_ends_segment(kind);
}

static void complete_next(reknit_world *world) {
    rk_queue_client *calls = &world->calls;
    size_t index = calls->completed % RK_QUEUE_SLOTS;
    rk_reply reply = calls->queue->slots[index].reply;
    if (reply.checksum != rk_checksum_reply(calls->completed, &reply)) {
        rk_world_end(world, REKNIT_RESTART,
                     "the trainer has damaged its shared memory: a reply has a wrong checksum");
        return;
    }
    const rk_destination *destination = &calls->destinations[index];
    reply.ranks =
        *rk_contributor_log_record(&world->contributor_log, calls->completed + 1,
                                   (rk_call_kind)destination->signature.kind, &reply.ranks);
    rk_error error;
    reknit_status status =
        destination->on_device ? REKNIT_OK : rk_result_deliver(world, &reply, destination, &error);
    /* The sidecar reuses the results of a trainer that it has sent back. Acquire, twice: the copy
     * ends before this is read, and the reason is then whole. */
    atomic_thread_fence(memory_order_acquire);
    if (atomic_load_explicit(&calls->queue->ended, memory_order_acquire) == REKNIT_RESTART) {
        status = RK_FAIL(&error, REKNIT_RESTART, "%s", calls->queue->reason);
    }
    if (status != REKNIT_OK) {
        rk_world_end(world, status, error.text);
        return;
    }
    calls->completed++;
    calls->replaying = reply.replaying != 0;
    if (reply.checkpoint_due && is_world_collective(destination) && !calls->first_due) {
        calls->first_due = calls->completed;
    }
}

static bool can_complete(const rk_queue_client *calls, uint64_t answered) {
    return calls->completed < answered &&
           (!calls->destinations[calls->completed % RK_QUEUE_SLOTS].on_device ||
            calls->delivered_to_device > calls->completed);
}

void rk_queue_client_collect(reknit_world *world) {
    rk_queue_client *calls = &world->calls;
    rk_queue *queue = calls->queue;
    if (!queue || world->ended != REKNIT_OK) {
        return;
    }
    /* Acquire, for the reason and the replies that the sidecar released. `ended` is read first, so
     * that no call that completed before the end is missed. */
    uint32_t ended = atomic_load_explicit(&queue->ended, memory_order_acquire);
    uint64_t completed = atomic_load_explicit(&queue->completed, memory_order_acquire);
    completed = RK_MIN(completed, calls->started);
    if (can_complete(calls, completed)) {
        while (can_complete(calls, completed) && world->ended == REKNIT_OK) {
            complete_next(world);
        }
        store_and_wake(calls, &queue->consumed, calls->completed);
        rk_input_arena_sweep(&world->arena, calls->completed);
    }
    if (ended != REKNIT_OK) {
        rk_world_end(world, (reknit_status)ended, queue->reason);
    }
}

void rk_queue_client_hang_up(reknit_world *world) {
    rk_queue_client_collect(world);
    rk_world_end(world, REKNIT_UNAVAILABLE, RK_SIDECAR_GONE);
}

/* Relaxed: it only ends a wait, after which rk_queue_client_collect reads both again. */
static bool has_changed(const rk_queue *queue, uint64_t seen) {
    return atomic_load_explicit(&queue->completed, memory_order_relaxed) != seen ||
           atomic_load_explicit(&queue->ended, memory_order_relaxed) != REKNIT_OK;
}

/* Spinning through a long call would only take the processor from the sidecar. */
static bool is_worth_spinning(const rk_queue_client *calls) {
    return calls->destinations[calls->completed % RK_QUEUE_SLOTS].length < RK_COLD_BYTES;
}

static bool spin(const rk_queue *queue, uint64_t seen) {
    int64_t until = rk_now_us() + RK_SPIN_US;
    while (!has_changed(queue, seen)) {
        if (rk_now_us() >= until) {
            return false;
        }
        sched_yield();
    }
    return true;
}

/* UNAVAILABLE if the socket has closed. */
static reknit_status sleep_on(const rk_queue_client *calls, int socket, uint64_t seen,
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
static void republish(rk_queue_client *calls) {
    store_and_wake(calls, &calls->queue->published, calls->held ? calls->held - 1 : calls->started);
    eventfd_write(calls->wake_sidecar, 1);
}

static reknit_status watch(reknit_world *world, int64_t deadline) {
    rk_queue_client *calls = &world->calls;
    uint64_t seen = calls->completed;
    bool spins = is_worth_spinning(calls);
    calls->watched = true;
    pthread_mutex_unlock(&world->lock);

    rk_error error;
    reknit_status status = REKNIT_OK;
    if (!spins || !spin(calls->queue, seen)) {
        int64_t until = deadline == RK_NO_DEADLINE ? rk_now_ms() + REPUBLISH_MS : deadline;
        status = sleep_on(calls, world->connection.fd, seen, until, &error);
    }

    pthread_mutex_lock(&world->lock);
    calls->watched = false;
    pthread_cond_broadcast(&calls->watcher_back);
    if (status == REKNIT_UNAVAILABLE) {
        rk_queue_client_hang_up(world);
    } else if (status == REKNIT_SYSTEM) {
        rk_world_end(world, status, error.text);
    } else if (status == REKNIT_INTERRUPTED) {
        republish(calls);
    }
    return status == REKNIT_INTERRUPTED && deadline != RK_NO_DEADLINE ? status : REKNIT_OK;
}

static reknit_status follow_watcher(reknit_world *world, int64_t deadline) {
    if (deadline == RK_NO_DEADLINE) {
        pthread_cond_wait(&world->calls.watcher_back, &world->lock);
        return REKNIT_OK;
    }
    struct timespec until = {deadline / 1000, deadline % 1000 * 1000000};
    int failure = pthread_cond_timedwait(&world->calls.watcher_back, &world->lock, &until);
    return failure ? REKNIT_INTERRUPTED : REKNIT_OK;
}

reknit_status rk_queue_client_await(reknit_world *world, reknit_ticket ticket, bool interruptible) {
    int64_t deadline = rk_wait_deadline(interruptible);
    rk_queue_client_collect(world);
    while (world->calls.completed < ticket) {
        RK_TRY(rk_world_check_alive(world));
        rk_partial_result_follow(world);
        bool watched = world->calls.watched || rk_queue_client_awaits_device(&world->calls);
        RK_TRY(watched ? follow_watcher(world, deadline) : watch(world, deadline));
        rk_queue_client_collect(world);
    }
    return REKNIT_OK;
}
