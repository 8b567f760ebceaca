#include "client/live/saved_step.h"

#include <inttypes.h>

#include "base/text.h"
#include "client/completion.h"
#include "client/live/borrower.h"
#include "client/live/comparison.h"
#include "client/live/step_image.h"

reknit_status rk_saved_step_refuse(reknit_world *world, const char *cause) {
    rk_packet packet = {.kind = RK_PACKET_ROLL_BACK, .value = RK_ROLLBACK_FURTHER};
    rk_text_append(packet.text, RK_ERROR_SIZE,
                   "the newest checkpoint was saved inside a step, which this job cannot repeat: "
                   "%.200s",
                   cause);
    return rk_world_request(world, &packet);
}

reknit_status rk_saved_step_begin(reknit_world *world) {
    rk_live *live = &world->live;
    if (!rk_saved_step_is_repeated(live)) {
        return REKNIT_OK;
    }
    live->calls_to_replay = live->saved_step.calls.count;
    if (live->saved_step.ranks == (uint32_t)world->size) {
        return REKNIT_OK;
    }
    rk_error cause;
    rk_error_set(&cause, "%" PRIu32 " ranks made it, and this job has %d", live->saved_step.ranks,
                 world->size);
    return rk_saved_step_refuse(world, cause.text);
}

bool rk_saved_step_note_call(rk_live *live, const rk_destination *to, bool is_due) {
    rk_step_calls *calls = &live->step_calls;
    if (rk_call_ends_segment(to->signature.kind)) {
        *calls = (rk_step_calls){0};
        live->saved_step = (rk_step_record){0};
        live->changes = REKNIT_CHANGES_REPEATABLE;
        live->sums.count = 0;
        live->lacked_previous = false;
        return false;
    }
    if (!rk_destination_is_worlds(to)) {
        return false;
    }
    calls->count++;
    calls->hash = rk_step_hash_call(calls->hash, &to->signature);
    if (calls->count <= live->saved_step.calls.count) {
        is_due = calls->count == live->saved_step.calls.first_due;
    }
    if (is_due && calls->first_due == 0) {
        calls->first_due = calls->count;
    }
    return is_due;
}

static reknit_status check_calls(reknit_world *world, const rk_destination *to) {
    const rk_live *live = &world->live;
    RK_TRY(rk_world_await(world, world->calls.started, world->interruptible));
    if (live->table.count == 0) {
        return rk_saved_step_refuse(world, "it has no live state");
    }
    uint64_t hash = 0;
    RK_TRY(rk_step_hash_end(world, live->saved_step.at_message ? NULL : to, &hash));
    return hash == live->saved_step.calls.hash
               ? REKNIT_OK
               : rk_saved_step_refuse(world, "it makes other calls or changes in that step");
}

/* The trainer that was saved may have changed its regions between the start of its last call and
 * its wait, so they are taken at both points, unless the second would overwrite a result. */
reknit_status rk_saved_step_before_call(reknit_world *world, const rk_destination *to) {
    rk_live *live = &world->live;
    bool ends_step = rk_call_ends_segment(to->signature.kind);
    if (!rk_saved_step_is_repeated(live) || (live->calls_to_replay > 0 && !ends_step)) {
        return REKNIT_OK;
    }
    bool is_last_chance = ends_step || rk_regions_overlap(&live->table, to->recv, to->length);
    if (live->saved_call == 0) {
        RK_TRY(check_calls(world, to));
    }
    if (live->saved_step.at_message) {
        rk_borrow_end(world); /* the step has gone past the saved point */
        return REKNIT_OK;
    }
    if (live->saved_call == 0 || is_last_chance) {
        RK_TRY(rk_comparison_catch_up(world));
        live->saved_call = world->calls.started + 1;
    }
    if (is_last_chance) {
        rk_borrow_end(world);
    }
    return REKNIT_OK;
}

reknit_status rk_saved_step_after_wait(reknit_world *world, reknit_ticket ticket) {
    const rk_live *live = &world->live;
    if (rk_saved_step_is_repeated(live) && live->saved_call != 0 && ticket >= live->saved_call) {
        RK_TRY(rk_comparison_catch_up(world));
        rk_borrow_end(world);
    }
    return REKNIT_OK;
}
