#include "client/call.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/copy.h"
#include "base/memory.h"
#include "client/call_site.h"
#include "client/completion.h"
#include "client/gpu/gpu.h"
#include "client/input_memory.h"
#include "client/live/live.h"
#include "client/live/resident_results.h"
#include "client/live/saved_step.h"

static reknit_status refuse(reknit_world *world, const rk_signature *signature, const char *why) {
    return rk_call_refuse(signature, why, &world->error);
}

/* What may occur only once in set-up, or 0. */
static uint64_t set_up_key(const reknit_world *world, const rk_destination *to) {
    const rk_signature *signature = &to->signature;
    if (world->stage != RK_STAGE_SET_UP || !signature->key || rk_call_is_paired(signature->kind)) {
        return 0;
    }
    return signature->key ^ to->among->id;
}

static reknit_status check_order(reknit_world *world, const rk_destination *to) {
    const rk_signature *signature = &to->signature;
    RK_TRY(rk_world_check_open(world));
    bool setting_up = world->stage == RK_STAGE_SET_UP;
    if (signature->kind == RK_CALL_LOAD && !setting_up) {
        return refuse(world, signature, "it can be called only once");
    }
    if (signature->kind == RK_CALL_CHECKPOINT && setting_up) {
        return refuse(world, signature, "call load_checkpoint first");
    }
    if (to->split && !setting_up) {
        return RK_FAIL(
            &world->error, REKNIT_INVALID,
            "split: call it before load_checkpoint, where a restarted rank repeats it, or "
            "make the group from a list of its ranks");
    }
    uint64_t key = set_up_key(world, to);
    for (size_t i = 0; key && i < world->set_up_key_count; i++) {
        if (world->set_up_keys[i] == key) {
            return refuse(world, signature,
                          "the name was used already, and before load_checkpoint a name may be "
                          "used only once");
        }
    }
    return REKNIT_OK;
}

static void record_order(reknit_world *world, const rk_destination *to) {
    const rk_signature *signature = &to->signature;
    uint64_t key = set_up_key(world, to);
    if (rk_call_ends_segment(signature->kind)) {
        world->stage = signature->kind == RK_CALL_FINALIZE ? RK_STAGE_FINALIZED : RK_STAGE_TRAINING;
        world->calls.checkpoint_due = false;
        world->calls.first_due = 0;
    } else if (key) {
        world->set_up_keys = rk_grow(world->set_up_keys, &world->set_up_key_capacity,
                                     world->set_up_key_count + 1, sizeof key);
        world->set_up_keys[world->set_up_key_count++] = key;
    }
}

/* Sets `span` to where the sidecar finds the input, and `copy` too if it had to be copied. */
static reknit_status place(reknit_world *world, rk_input input, size_t alignment, rk_span *span,
                           rk_span *copy) {
    if (input.length == 0) {
        return REKNIT_OK;
    }
    uint64_t offset = (uintptr_t)input.bytes - (uintptr_t)world->input.bytes;
    uint64_t granted = world->arena.granted;
    if (offset >= RK_INPUT_START && offset < granted && input.length <= granted - offset &&
        offset % alignment == 0) {
        *span = (rk_span){offset, input.length};
        return REKNIT_OK;
    }
    RK_TRY(rk_world_take_input(world, input.length, copy));
    rk_copy(world->input.bytes + copy->offset, input.bytes, input.length);
    *span = *copy;
    return REKNIT_OK;
}

static reknit_status publish(reknit_world *world, const rk_call *call, reknit_ticket *ticket) {
    const rk_destination *to = &call->destination;
    const reknit_group *among = to->among;
    rk_request request = {.signature = to->signature,
                          .group = among->id,
                          .shared_digest = call->shared_digest,
                          .blocking = call->blocking,
                          .view = to->view != NULL,
                          .last_boundary = call->is_last_boundary,
                          .any_size = call->takes_any_size,
                          .lent_result = to->lent_result && !to->resident,
                          .resident = to->resident,
                          .repeats_saved_step = rk_saved_step_is_repeated(&world->live)};
    if (rk_signature_is_boundary(&to->signature)) {
        request.lent = world->live.table.sizes;
        request.lent.may_differ = call->is_final_state;
    }
    RK_TRY(rk_live_compare(world, &request));
    if (world->traced) {
        rk_call_site_describe(request.site, call->site, call->return_address);
    }
    size_t members = among->members ? among->size * sizeof *among->members : 0;
    size_t lengths = call->lengths ? among->size * sizeof *call->lengths : 0;
    struct {
        rk_input input;
        size_t alignment;
        rk_span *span;
        rk_span copy;
    } parts[] = {
        {call->input, rk_type_size(to->signature.type), &request.input, {0}},
        {call->local, 1, &request.local, {0}},
        {{among->members, members}, sizeof *among->members, &request.members, {0}},
        {{call->lengths, lengths}, sizeof *call->lengths, &request.lengths, {0}},
    };
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < RK_COUNT(parts) && status == REKNIT_OK; i++) {
        status = place(world, parts[i].input, parts[i].alignment, parts[i].span, &parts[i].copy);
    }
    if (status == REKNIT_OK) {
        record_order(world, to);
        request.input_stays = parts[0].copy.length > 0;
        rk_destination destination = *to;
        /* A lent region must hold the call's input for as long as the call may run again. */
        destination.copies_early = rk_partial_result_suits(to, world->input) &&
                                   !rk_regions_overlap(&world->live.table, to->recv, to->length);
        rk_live_count_call(&world->live, &request);
        rk_resident_results_note(&world->live.resident, to);
        *ticket = rk_queue_client_publish(&world->calls, &request, &destination);
    }
    for (size_t i = 0; i < RK_COUNT(parts); i++) {
        rk_world_retire_input(world, parts[i].copy);
    }
    return status;
}

/* A wait releases the lock, so the checks are made again after each. */
static reknit_status start(reknit_world *world, const rk_call *call, reknit_ticket *ticket) {
    rk_queue_client *calls = &world->calls;
    const rk_signature *signature = &call->destination.signature;
    for (;;) {
        rk_world_collect(world);
        RK_TRY(check_order(world, &call->destination));
        RK_TRY(rk_live_before_call(world, &call->destination));
        reknit_ticket awaited = calls->started;
        if (rk_queue_client_is_full(calls)) {
            awaited = calls->completed + 1;
        } else if (!rk_call_ends_segment(signature->kind) || rk_queue_client_is_empty(calls)) {
            RK_TRY(rk_call_ends_segment(signature->kind) ? rk_gpu_trim_host_memory(world)
                                                         : REKNIT_OK);
            reknit_status status = call->destination.on_device
                                       ? rk_gpu_publish(world, call, publish, ticket)
                                       : publish(world, call, ticket);
            /* Memory that calls in flight hold is worth waiting for. */
            if (status != REKNIT_NO_MEMORY || rk_queue_client_is_empty(calls)) {
                return status;
            }
        }
        RK_TRY(rk_world_await(world, awaited, world->interruptible));
    }
}

/* A set-up call's result is kept whole in any case, unless it is lent. Any other is cut only if
 * its inputs and two results would not fit, as cutting changes the order of a sum. */
static bool goes_in_chunks(const reknit_world *world, const rk_destination *to) {
    uint64_t most =
        world->live.budget / (world->processes == 1 ? 3 : (uint64_t)world->processes + 3);
    return to->lent_result ||
           (rk_call_can_be_chunked(to) && world->stage == RK_STAGE_TRAINING && to->length > most);
}

static rk_call chunk_of(const rk_call *call, uint64_t offset) {
    rk_call chunk = *call;
    rk_destination *to = &chunk.destination;
    to->length = RK_MIN(call->destination.length - offset, RK_STATE_CHUNK_BYTES);
    to->signature.count = to->length / rk_type_size(to->signature.type);
    to->signature.key += to->signature.key ? offset : 0;
    to->recv = (uint8_t *)to->recv + offset;
    to->lent_result = to->lent_result ? to->recv : NULL;
    if (chunk.input.length > 0) {
        chunk.input = (rk_input){(const uint8_t *)call->input.bytes + offset, to->length};
    }
    chunk.blocking &= offset + to->length == call->destination.length;
    return chunk;
}

/* An early chunk's result would overwrite a later one's input, so such a call runs in place. */
static void undo_overlap(const reknit_world *world, rk_call *call) {
    uintptr_t ahead = (uintptr_t)call->destination.recv - (uintptr_t)call->input.bytes;
    if (ahead > 0 && ahead < call->input.length && !call->destination.on_device) {
        if (world->chunked.started_bytes == 0) {
            memmove(call->destination.recv, call->input.bytes, call->input.length);
        }
        call->input.bytes = call->destination.recv;
    }
}

/* The ticket is the last chunk's. After INTERRUPTED, the same call goes on with the next chunk. */
static reknit_status start_chunks(reknit_world *world, rk_call *call, reknit_ticket *ticket) {
    const rk_destination *to = &call->destination;
    uint64_t window =
        rk_call_window(world->live.budget, (uint32_t)world->processes) / RK_STATE_CHUNK_BYTES;
    reknit_ticket last = 0;
    undo_overlap(world, call);
    do {
        reknit_ticket started = world->calls.started;
        rk_call chunk = chunk_of(call, world->chunked.started_bytes);
        RK_TRY(rk_world_await(world, started - RK_MIN(started, window - 1), world->interruptible));
        RK_TRY(start(world, &chunk, &last));
        world->chunked.recv = to->recv;
        world->chunked.count = to->signature.count;
        world->chunked.started_bytes += chunk.destination.length;
    } while (world->chunked.started_bytes < to->length);
    world->chunked.started_bytes = 0;
    *ticket = last;
    return REKNIT_OK;
}

static reknit_status start_whole_or_in_chunks(reknit_world *world, rk_call *call,
                                              reknit_ticket *ticket) {
    const rk_destination *to = &call->destination;
    reknit_status status = REKNIT_OK;
    if (world->chunked.started_bytes > 0 &&
        (world->chunked.recv != to->recv || world->chunked.count != to->signature.count)) {
        status = refuse(world, &to->signature,
                        "a large call before it was interrupted halfway, and not repeated");
    } else {
        status = !to->resident && goes_in_chunks(world, to) ? start_chunks(world, call, ticket)
                                                            : start(world, call, ticket);
    }
    if (world->chunked.started_bytes > 0 && status != REKNIT_INTERRUPTED) {
        rk_world_end(world, status, world->error.text);
    }
    return status;
}

/* Only here does checkpoint_due turn true, or do the active ranks and contributors change: the
 * ranks wait for the same calls, but how far each has collected at that moment depends on timing.
 */
static reknit_status finish(reknit_world *world, reknit_ticket ticket, bool interruptible) {
    rk_queue_client *calls = &world->calls;
    reknit_status status = rk_world_await(world, ticket, interruptible);
    if (status == REKNIT_OK && calls->first_due && calls->first_due <= ticket) {
        calls->checkpoint_due = true;
    }
    if (status == REKNIT_OK) {
        calls->waited = RK_MAX(calls->waited, ticket);
    }
    bool finalizing = world->stage == RK_STAGE_FINALIZED && ticket == calls->started;
    if (status == REKNIT_FINISHED && finalizing) {
        return REKNIT_OK;
    }
    RK_TRY(status);
    do {
        status = rk_live_after_call(world, ticket);
    } while (status == REKNIT_INTERRUPTED && !interruptible);
    return status;
}

static reknit_status run(reknit_world *world, rk_call *call, const reknit_options *options) {
    RK_TRY(rk_world_check_open(world));
    RK_TRY(rk_call_prepare(world, call, options));
    if (call->ticket) {
        return start_whole_or_in_chunks(world, call, call->ticket);
    }
    reknit_ticket ticket = 0;
    RK_TRY(start_whole_or_in_chunks(world, call, &ticket));
    return finish(world, ticket, false);
}

reknit_status rk_call_run(reknit_world *world, rk_call *call, const reknit_options *options) {
    reknit_status status = run(world, call, options);
    free(call->lengths);
    return status;
}

static reknit_status check_ticket(reknit_world *world, reknit_ticket ticket) {
    if (ticket == 0 || ticket > world->calls.started) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "no call has the ticket %" PRIu64, ticket);
    }
    return REKNIT_OK;
}

reknit_status reknit_wait(reknit_ticket ticket, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    reknit_status status = check_ticket(world, ticket);
    if (status == REKNIT_OK) {
        status = finish(world, ticket, world->interruptible);
    }
    return rk_world_leave(world, status);
}

static reknit_status test(reknit_world *world, reknit_ticket ticket, bool *complete) {
    if (!complete) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`complete` is NULL");
    }
    RK_TRY(check_ticket(world, ticket));
    world->calls.awaited = RK_MAX(world->calls.awaited, ticket);
    rk_world_collect(world);
    if (world->calls.completed < ticket && rk_connection_has_closed(&world->connection)) {
        rk_world_hang_up(world);
    }
    *complete = world->calls.completed >= ticket;
    if (*complete) {
        return rk_live_after_call(world, ticket);
    }
    return rk_world_check_alive(world);
}

reknit_status reknit_test(reknit_ticket ticket, bool *complete, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, test(world, ticket, complete));
}
