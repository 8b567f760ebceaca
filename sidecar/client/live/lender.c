#include "client/live/lender.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>

#include "client/completion.h"
#include "client/gpu/gpu.h"
#include "client/live/memory.h"
#include "client/live/previous.h"
#include "client/live/step_image.h"
#include "client/live/sums.h"

static const rk_region *find_result(const rk_live *live, uint64_t position) {
    for (size_t i = 0; i < live->result_count; i++) {
        if (live->results[i].key == position) {
            return &live->results[i];
        }
    }
    return NULL;
}

static reknit_status export_region(reknit_world *world, const rk_region *region,
                                   rk_state_message *message) {
    const rk_state_range *range = &message->range;
    if (!region || region->size != range->size || range->offset > region->size ||
        range->length > region->size - range->offset) {
        message->outcome = RK_RANGE_MISSING;
        return REKNIT_OK;
    }
    if (range->compare) {
        uint64_t checksum = 0;
        RK_TRY(rk_region_checksum(world, region, range->offset, range->length, &checksum));
        if (checksum == range->checksum) {
            message->outcome = RK_RANGE_EQUAL;
            return REKNIT_OK;
        }
    }
    return rk_region_copy_out(world, region, range->offset, message->span);
}

static reknit_status export_overlap(reknit_world *world, const rk_region *region,
                                    const rk_state_message *message) {
    uint64_t wanted = message->range.offset;
    uint64_t start = RK_MAX(region->image_offset, wanted);
    uint64_t end = RK_MIN(region->image_offset + region->size, wanted + message->span.length);
    if (region->image_offset == UINT64_MAX || start >= end) {
        return REKNIT_OK;
    }
    return rk_region_copy_out(world, region, start - region->image_offset,
                              (rk_span){message->span.offset + start - wanted, end - start});
}

static reknit_status export_image(reknit_world *world, const rk_state_message *message) {
    const rk_regions *table = &world->live.table;
    rk_region index = {.address = table->index.data, .size = table->index.length};
    RK_TRY(export_overlap(world, &index, message));
    for (size_t i = 0; i < table->count; i++) {
        RK_TRY(export_overlap(world, &table->items[i], message));
    }
    return REKNIT_OK;
}

static void export_previous(const rk_live *live, rk_state_message *message) {
    const rk_previous_chunk *chunk = rk_previous_find(&live->previous, &message->range);
    if (chunk) {
        message->span = chunk->copy;
    } else {
        message->outcome = RK_RANGE_MISSING;
    }
}

static void describe_image(const rk_live *live, uint64_t size, rk_state_message *message) {
    message->outcome = size > 0 ? RK_RANGE_SENT : RK_RANGE_MISSING;
    message->range.size = size;
    message->range.offset = size - live->table.sizes.frozen;
}

/* A trainer may go on computing while a call that is not the world's is in flight. */
static bool stands_still(const reknit_world *world) {
    return rk_destination_is_worlds(rk_world_oldest_call(world)) ||
           world->calls.awaited > world->calls.completed;
}

/* Scripts change weights by hand where the caller of reknit_set_changes cannot see it. Only the
 * worker's first process gives its regions as they are now, so only its sums matter. */
static reknit_status check_sums(reknit_world *world, bool *holds) {
    return *holds && world->rank % world->processes == 0 ? rk_sums_are_current(world, holds)
                                                         : REKNIT_OK;
}

static reknit_status confirm_unchanged(reknit_world *world, rk_state_message *message) {
    const rk_live *live = &world->live;
    bool unchanged = live->changes == REKNIT_CHANGES_NONE && live->table.count > 0 &&
                     live->table.sizes.partial == 0 &&
                     live->previous.hash == live->table.previous_hash && stands_still(world);
    RK_TRY(check_sums(world, &unchanged));
    if (unchanged) {
        RK_TRY(rk_previous_difference(world, &message->range.checksum));
    }
    describe_image(live, unchanged ? live->table.sizes.image : 0, message);
    return REKNIT_OK;
}

static reknit_status confirm_repeatable(reknit_world *world, rk_state_message *message) {
    const rk_live *live = &world->live;
    bool repeatable = live->changes != REKNIT_CHANGES_UNREPEATABLE && stands_still(world);
    RK_TRY(check_sums(world, &repeatable));
    uint64_t size = 0;
    if (repeatable) {
        RK_TRY(rk_step_image_lay_out(world, &size));
    }
    describe_image(live, size, message);
    return REKNIT_OK;
}

static reknit_status export_step_image(reknit_world *world, rk_state_message *message) {
    rk_state_range *range = &message->range;
    if (world->live.step_index.length == 0) {
        message->outcome = RK_RANGE_MISSING; /* the trainer has gone on with a call in flight */
        return REKNIT_OK;
    }
    return rk_step_image_export(world, range->offset, message->span,
                                range->kind == RK_RANGE_STEP_PREVIOUS, &range->checksum);
}

/* Turns the request into its answer. */
static reknit_status export(reknit_world *world, rk_state_message *message) {
    const rk_live *live = &world->live;
    rk_state_range *range = &message->range;
    /* The results of earlier calls may belong in the regions, or be lent themselves. */
    rk_world_collect(world);
    RK_TRY(rk_world_check_alive(world));
    if (world->calls.completed != message->call || range->length > live->buffer.length) {
        message->outcome = range->length > live->buffer.length ? RK_RANGE_MISSING : RK_RANGE_LATER;
        return REKNIT_OK;
    }
    RK_TRY(rk_gpu_allow_captures(world));
    RK_TRY(rk_gpu_await_previous(world));
    message->outcome = RK_RANGE_SENT;
    message->span = (rk_span){live->buffer.offset, range->length};
    switch (range->kind) {
    case RK_RANGE_CURRENT:
        return export_region(world, rk_regions_find(&live->table, range->key), message);
    case RK_RANGE_RESULT:
        return export_region(world, find_result(live, range->key), message);
    case RK_RANGE_PREVIOUS:
        export_previous(live, message);
        return REKNIT_OK;
    case RK_RANGE_UNCHANGED:
        return confirm_unchanged(world, message);
    case RK_RANGE_BOUNDARY_IMAGE:
        message->outcome = live->changes == REKNIT_CHANGES_NONE ? RK_RANGE_SENT : RK_RANGE_MISSING;
        return export_image(world, message);
    case RK_RANGE_REPEATABLE:
        return confirm_repeatable(world, message);
    case RK_RANGE_STEP_IMAGE:
    case RK_RANGE_STEP_PREVIOUS:
        return export_step_image(world, message);
    case RK_RANGE_IMAGE:
        return export_image(world, message);
    default:
        return rk_regions_digest(world, REKNIT_REGION_FROZEN, &range->checksum);
    }
}

static void *run(void *argument) {
    reknit_world *world = argument;
    rk_state_message message;
    while (recv(world->live.socket, &message, sizeof message, 0) == sizeof message) {
        pthread_mutex_lock(&world->lock);
        rk_error users_error = world->error;
        reknit_status status = export(world, &message);
        if (status != REKNIT_OK) {
            /* The job must not count on a trainer that cannot lend. */
            rk_world_end(world, status, world->error.text);
            rk_connection_shut(&world->connection);
        }
        world->error = users_error;
        pthread_mutex_unlock(&world->lock);
        if (status != REKNIT_OK) {
            break;
        }
        send(world->live.socket, &message, sizeof message, MSG_NOSIGNAL);
    }
    return NULL;
}

reknit_status rk_lender_start(reknit_world *world) {
    rk_live *live = &world->live;
    if (live->has_lender) {
        return REKNIT_OK;
    }
    /* Signals are for the trainer's threads, whose waits they interrupt. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    errno = pthread_create(&live->lender, NULL, run, world);
    live->has_lender = errno == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return live->has_lender ? REKNIT_OK : RK_FAIL_ERRNO(&world->error, "cannot start a thread");
}

void rk_lender_stop(reknit_world *world) {
    if (world->live.has_lender) {
        shutdown(world->live.socket, SHUT_RD);
        pthread_join(world->live.lender, NULL);
    }
}
