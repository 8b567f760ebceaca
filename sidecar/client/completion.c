#include "client/completion.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/copy.h"
#include "base/memory.h"
#include "client/group.h"
#include "client/live/saved_step.h"
#include "shm/checksum.h"

enum {
    REPUBLISH_MS = 1000
};

static const rk_partial_result *oldest_partial_result(const rk_queue_client *calls) {
    return &calls->queue->slots[calls->completed % RK_QUEUE_SLOTS].partial_result;
}

static void copy_early(reknit_world *world) {
    rk_queue_client *calls = &world->calls;
    const rk_destination *to = &calls->destinations[calls->completed % RK_QUEUE_SLOTS];
    if (to->copies_early) {
        rk_partial_result_follow(&calls->partial_copy, oldest_partial_result(calls), world->journal,
                                 to);
    }
}

/* A split is an allgather of the ranks' choices. */
static reknit_status deliver_split(reknit_world *world, const rk_result_source *source,
                                   const rk_reply *reply, rk_destination to, rk_error *error) {
    to.recv = rk_allocate(to.among->size, sizeof(rk_split_choice));
    reknit_status status = rk_result_deliver(source, reply, &to, 0, error);
    if (status == REKNIT_OK) {
        *to.split = rk_group_split(world, to.among, to.signature.key, to.recv);
    }
    free(to.recv);
    return status;
}

reknit_status rk_world_deliver(reknit_world *world, const rk_reply *reply, const rk_destination *to,
                               rk_error *error) {
    rk_queue_client *calls = &world->calls;
    rk_result_source source = {world->journal, (size_t)world->size, (size_t)world->processes};
    if (reply->dropped) {
        return REKNIT_OK;
    }
    if (to->split) {
        return deliver_split(world, &source, reply, *to, error);
    }
    size_t copied = to->copies_early ? rk_partial_result_finish(&calls->partial_copy,
                                                                oldest_partial_result(calls))
                                     : 0;
    return rk_result_deliver(&source, reply, to, copied, error);
}

static void note_for_live_state(reknit_world *world, const rk_reply *reply,
                                const rk_destination *to) {
    rk_live *live = &world->live;
    if (rk_call_ends_segment(to->signature.kind)) {
        live->spare = reply->spare;
        live->result_count = 0;
        live->previous_is_due = rk_signature_is_boundary(&to->signature);
        live->source = reply->state_source;
        live->calls_to_replay = reply->calls_to_replay;
        live->replay_end = reply->position;
        live->resident.follow_boundary |= reply->state_source != RK_FROM_NOWHERE;
    } else if (to->lent_result && live->table.count > 0) {
        live->results = rk_grow(live->results, &live->result_capacity, live->result_count + 1,
                                sizeof *live->results);
        live->results[live->result_count++] =
            (rk_region){.key = reply->position,
                        .address = to->lent_result,
                        .size = to->length,
                        .flags = to->on_device ? REKNIT_REGION_ON_DEVICE : 0,
                        .stream = to->stream};
    }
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
        destination->on_device ? REKNIT_OK : rk_world_deliver(world, &reply, destination, &error);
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
    note_for_live_state(world, &reply, destination);
    calls->completed++;
    calls->replaying = reply.replaying != 0;
    if (rk_saved_step_note_call(&world->live, destination, reply.checkpoint_due) &&
        !calls->first_due) {
        calls->first_due = calls->completed;
    }
}

static bool can_complete(const rk_queue_client *calls, uint64_t answered) {
    return calls->completed < answered &&
           (!calls->destinations[calls->completed % RK_QUEUE_SLOTS].on_device ||
            calls->delivered_to_device > calls->completed);
}

void rk_world_collect(reknit_world *world) {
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
        rk_queue_client_mark_consumed(calls);
        rk_input_arena_sweep(&world->arena, calls->completed);
    }
    if (ended != REKNIT_OK) {
        rk_world_end(world, (reknit_status)ended, queue->reason);
    }
}

void rk_world_hang_up(reknit_world *world) {
    rk_world_collect(world);
    rk_world_end(world, REKNIT_UNAVAILABLE, RK_SIDECAR_GONE);
}

/* Spinning through a long call would only take the processor from the sidecar. */
static bool is_worth_spinning(const rk_queue_client *calls) {
    return calls->destinations[calls->completed % RK_QUEUE_SLOTS].length < RK_COLD_BYTES;
}

static reknit_status watch(reknit_world *world, int64_t deadline) {
    rk_queue_client *calls = &world->calls;
    uint64_t seen = calls->completed;
    bool spins = is_worth_spinning(calls);
    calls->watched = true;
    pthread_mutex_unlock(&world->lock);

    rk_error error;
    reknit_status status = REKNIT_OK;
    if (!spins || !rk_queue_client_spin(calls, seen)) {
        int64_t until = deadline == RK_NO_DEADLINE ? rk_now_ms() + REPUBLISH_MS : deadline;
        status = rk_queue_client_sleep(calls, world->connection.fd, seen, until, &error);
    }

    pthread_mutex_lock(&world->lock);
    calls->watched = false;
    pthread_cond_broadcast(&calls->watcher_back);
    if (status == REKNIT_UNAVAILABLE) {
        rk_world_hang_up(world);
    } else if (status == REKNIT_SYSTEM) {
        rk_world_end(world, status, error.text);
    } else if (status == REKNIT_INTERRUPTED) {
        rk_queue_client_republish(calls);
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

reknit_status rk_world_await(reknit_world *world, reknit_ticket ticket, bool interruptible) {
    int64_t deadline = rk_wait_deadline(interruptible);
    world->calls.awaited = RK_MAX(world->calls.awaited, ticket);
    rk_world_collect(world);
    while (world->calls.completed < ticket) {
        RK_TRY(rk_world_check_alive(world));
        copy_early(world);
        bool watched = world->calls.watched || rk_queue_client_awaits_device(&world->calls);
        RK_TRY(watched ? follow_watcher(world, deadline) : watch(world, deadline));
        rk_world_collect(world);
    }
    return REKNIT_OK;
}

static reknit_status exchange(reknit_world *world, rk_packet *packet) {
    RK_TRY(rk_input_arena_finish_growth(&world->arena, &world->error));
    RK_TRY(rk_channel_send(world->connection.fd, packet, &world->error));
    return rk_connection_receive(&world->connection, RK_NO_DEADLINE, packet, &world->error);
}

reknit_status rk_world_request(reknit_world *world, rk_packet *packet) {
    reknit_status status = exchange(world, packet);
    if (status == REKNIT_UNAVAILABLE) {
        rk_world_hang_up(world);
        return rk_world_check_alive(world);
    }
    RK_TRY(status);
    if (packet->status != REKNIT_OK) {
        return RK_FAIL(&world->error, (reknit_status)packet->status, "%s", packet->text);
    }
    return REKNIT_OK;
}
