#include "client/live/live.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "client/completion.h"
#include "client/live/borrower.h"
#include "client/live/comparison.h"
#include "client/live/lender.h"
#include "client/live/memory.h"
#include "client/live/previous.h"
#include "client/live/resident_results.h"
#include "client/live/saved_step.h"
#include "client/live/sums.h"

static reknit_status take_previous_if_due(reknit_world *world) {
    if (world->live.previous_is_due) {
        RK_TRY(rk_live_end_unless_interrupted(world, rk_previous_take(world)));
        world->live.previous_is_due = false;
    }
    return REKNIT_OK;
}

reknit_status rk_live_after_call(reknit_world *world, reknit_ticket ticket) {
    RK_TRY(rk_saved_step_after_wait(world, ticket));
    return take_previous_if_due(world);
}

static bool is_borrowing(const rk_live *live) {
    return live->source == RK_FROM_TRAINERS || rk_saved_step_is_repeated(live);
}

static reknit_status check_filled(reknit_world *world) {
    if (world->live.source != RK_FROM_NOWHERE && !world->live.filled) {
        return RK_FAIL(&world->error, REKNIT_INVALID,
                       "the checkpoint is a boundary, which leaves out what the ranks lend: call "
                       "lend first");
    }
    return REKNIT_OK;
}

reknit_status rk_live_before_call(reknit_world *world, const rk_destination *to) {
    rk_live *live = &world->live;
    RK_TRY(check_filled(world));
    RK_TRY(take_previous_if_due(world));
    bool is_worlds = rk_destination_is_worlds(to);
    live->was_emptied = false;
    if (live->source == RK_FROM_IMAGE && !is_borrowing(live)) {
        rk_borrow_end(world);
    }
    if (is_worlds) {
        RK_TRY(rk_saved_step_before_call(world, to));
    }
    if (live->source == RK_FROM_TRAINERS && is_worlds && live->calls_to_replay == 0) {
        RK_TRY(rk_comparison_catch_up(world));
        rk_borrow_end(world);
    }
    bool is_boundary = rk_signature_is_boundary(&to->signature);
    if (is_boundary && !live->table.items) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "boundary: call lend first");
    }
    if (to->lent_result && live->table.items) {
        RK_TRY(rk_live_reserve_buffer(world, to->length));
    }
    if (to->resident && live->source == RK_FROM_TRAINERS) {
        RK_TRY(rk_borrow_result(world, to));
    }
    return live->source == RK_FROM_NOWHERE && live->table.items ? rk_lender_start(world)
                                                                : REKNIT_OK;
}

static reknit_status tell(reknit_world *world, rk_packet_kind kind, const char *reason) {
    RK_TRY(rk_world_check_open(world));
    if (!reason) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`reason` is NULL");
    }
    if (kind == RK_PACKET_ROLL_BACK && world->live.saved_step.ranks != 0) {
        return rk_saved_step_refuse(world, reason);
    }
    rk_packet packet = {.kind = kind};
    rk_text_copy(packet.text, RK_ERROR_SIZE / 2, reason);
    return rk_world_request(world, &packet);
}

reknit_status rk_live_compare(reknit_world *world, rk_request *request) {
    rk_live *live = &world->live;
    if (!live->table.items || !rk_call_ends_segment(request->signature.kind)) {
        return REKNIT_OK;
    }
    bool was_exchanged = false;
    RK_TRY(rk_comparison_find_exchange(world, &was_exchanged));
    if (was_exchanged) {
        return tell(world, RK_PACKET_ROLL_BACK,
                    "a rank was lost while the contents of a lent array were exchanged");
    }
    if (request->signature.kind == RK_CALL_FINALIZE) {
        request->lent_digests.on_difference = live->at_finalize;
        return rk_comparison_digests(world, &request->lent_digests);
    }
    if (!rk_signature_is_boundary(&request->signature)) {
        return REKNIT_OK;
    }
    if (live->resident.follow_boundary && !request->last_boundary && !world->calls.first_due) {
        live->at_finalize = RK_MAX(live->at_finalize, RK_DIFFERENCE_FAILS);
        return REKNIT_OK;
    }
    live->at_finalize = request->last_boundary ? RK_DIFFERENCE_IS_ALLOWED : RK_DIFFERENCE_FAILS;
    request->lent_digests.on_difference = RK_DIFFERENCE_ROLLS_BACK;
    return rk_comparison_digests(world, &request->lent_digests);
}

void rk_live_count_call(rk_live *live, const rk_request *request) {
    live->calls_to_replay -= live->calls_to_replay > 0 && rk_request_is_worlds(request);
}

void rk_live_close(reknit_world *world) {
    rk_live *live = &world->live;
    rk_lender_stop(world);
    if (live->socket >= 0) {
        rk_connection_set_state_socket(-1);
        close(live->socket);
    }
    rk_regions_free(&live->table);
    rk_buffer_free(&live->image_index);
    rk_buffer_free(&live->step_index);
    free(live->previous.chunks);
    free(live->sums.items);
    free(live->results);
    rk_resident_results_free(&live->resident);
}

/* For the largest image, which is a step's, and may have each region twice. */
static reknit_status reserve_for(reknit_world *world, const rk_regions *regions) {
    uint64_t bytes = sizeof(uint64_t) + sizeof(rk_image_entry) + sizeof(rk_step_record);
    for (size_t i = 0; i < regions->count; i++) {
        bytes += 2 * (sizeof(rk_image_entry) + regions->items[i].size);
    }
    return rk_live_reserve_buffer(world, bytes);
}

static reknit_status fill(reknit_world *world) {
    rk_live *live = &world->live;
    if (live->source != RK_FROM_NOWHERE && !live->filled) {
        RK_TRY(rk_borrow_at_boundary(world));
        RK_TRY(rk_saved_step_begin(world));
        live->filled = live->previous_is_due = true;
        live->at_finalize = is_borrowing(live) ? RK_DIFFERENCE_ROLLS_BACK : live->at_finalize;
    }
    return take_previous_if_due(world);
}

static reknit_status lend(reknit_world *world, rk_regions *regions) {
    rk_live *live = &world->live;
    RK_TRY(rk_world_check_open(world));
    if (world->stage == RK_STAGE_SET_UP) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "lend: call load_checkpoint first");
    }
    if (!live->table.items) {
        RK_TRY(rk_world_await(world, world->calls.started, world->interruptible)); /* the load */
    }
    RK_TRY(take_previous_if_due(world));
    RK_TRY(reserve_for(world, regions));
    rk_buffer_free(&live->step_index);
    rk_regions earlier = live->table;
    live->table = *regions;
    *regions = earlier;
    live->filled &= !live->was_emptied;
    live->was_emptied = live->table.count == 0;
    return fill(world);
}

static reknit_status borrow(reknit_world *world, rk_regions *regions) {
    RK_TRY(rk_world_check_open(world));
    RK_TRY(check_filled(world));
    if (!is_borrowing(&world->live)) {
        return RK_FAIL(&world->error, REKNIT_INVALID,
                       "borrow: this rank has caught up, so the others no longer wait for it");
    }
    RK_TRY(reserve_for(world, regions));
    return rk_borrow_current(world, regions, true);
}

static reknit_status with_regions(const reknit_region *given, size_t count, reknit_world *world,
                                  reknit_status (*use)(reknit_world *, rk_regions *)) {
    RK_TRY(rk_world_enter(world));
    rk_regions regions;
    reknit_status status = rk_regions_read(
        given, count, (rk_regions_owner){world->rank, world->size, world->processes}, &regions,
        &world->error);
    status = status == REKNIT_OK ? use(world, &regions) : status;
    rk_regions_free(&regions);
    return rk_world_leave(world, status);
}

reknit_status reknit_lend(const reknit_region *regions, size_t count, reknit_world *world) {
    return with_regions(regions, count, world, lend);
}

reknit_status reknit_borrow(const reknit_region *regions, size_t count, reknit_world *world) {
    return with_regions(regions, count, world, borrow);
}

bool reknit_borrowing(reknit_world *world) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool borrowing = is_borrowing(&world->live) && !rk_saved_step_may_be_past(&world->live);
    pthread_mutex_unlock(&world->lock);
    return borrowing;
}

bool reknit_has_previous(reknit_world *world) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool has_previous = rk_previous_is_whole(&world->live);
    pthread_mutex_unlock(&world->lock);
    return has_previous;
}

void reknit_set_changes(reknit_changes changes, reknit_world *world) {
    if (rk_world_enter(world) == REKNIT_OK) {
        world->live.changes = changes;
        world->live.sums.count = 0;
        rk_buffer_free(&world->live.step_index);
        pthread_mutex_unlock(&world->lock);
    }
}

reknit_status reknit_add_sum(const reknit_region *regions, size_t count, const reknit_region *sum,
                             reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    reknit_status status = rk_world_check_open(world);
    return rk_world_leave(world,
                          status == REKNIT_OK ? rk_sums_add(world, regions, count, sum) : status);
}

static reknit_status digest(reknit_world *world, const reknit_region *given, size_t count,
                            uint64_t *digests) {
    RK_TRY(rk_world_check_open(world));
    if (count > 0 && (!given || !digests)) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`regions` or `digests` is NULL");
    }
    for (size_t i = 0; i < count; i++) {
        rk_region region;
        RK_TRY(rk_region_read(&given[i], &region, &world->error));
        RK_TRY(rk_live_reserve_buffer(world,
                                      region.flags & REKNIT_REGION_ON_DEVICE ? region.size : 0));
        RK_TRY(rk_region_digest(world, &region, &digests[i]));
    }
    return REKNIT_OK;
}

reknit_status reknit_digest(const reknit_region *regions, size_t count, uint64_t *digests,
                            reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, digest(world, regions, count, digests));
}

reknit_status reknit_roll_back(const char *reason, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, tell(world, RK_PACKET_ROLL_BACK, reason));
}

reknit_status reknit_explain_checkpoints(const char *reason, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, tell(world, RK_PACKET_EXPLAIN, reason));
}

size_t reknit_memory(reknit_world *world) {
    return world ? world->live.budget : 0;
}
