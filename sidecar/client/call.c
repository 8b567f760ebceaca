#include "client/call.h"

#include <inttypes.h>
#include <string.h>

#include "base/memory.h"
#include "client/site.h"
#include "client/world.h"

static bool returns_array(const rk_signature *signature) {
    return signature->kind == RK_CALL_ALLREDUCE || signature->kind == RK_CALL_BROADCAST ||
           signature->kind == RK_CALL_ALLGATHER;
}

static reknit_status refuse(reknit_world *world, const rk_signature *signature, const char *why) {
    return RK_FAIL(&world->error, REKNIT_INVALID, "%s: %s", rk_signature_describe(signature).text,
                   why);
}

static reknit_status check_arguments(reknit_world *world, const rk_call *call) {
    const rk_destination *to = &call->destination;
    const rk_signature *signature = &to->signature;
    RK_TRY(rk_signature_check(signature, (uint32_t)world->size, &world->error));
    if (signature->key && rk_call_is_boundary(signature->kind)) {
        return refuse(world, signature, "only collectives take a name");
    }
    if (to->view && !returns_array(signature)) {
        return refuse(world, signature, "this call has no view");
    }
    if (returns_array(signature) && signature->count > 0 && !to->recv && !to->view) {
        return refuse(world, signature, "`recv` is NULL");
    }
    if ((call->input.length && !call->input.bytes) || (call->local.length && !call->local.bytes)) {
        return refuse(world, signature, "the input is NULL");
    }
    return REKNIT_OK;
}

static reknit_status check_order(reknit_world *world, const rk_signature *signature) {
    RK_TRY(rk_world_check_open(world));
    bool setting_up = world->stage == RK_STAGE_SET_UP;
    if (signature->kind == RK_CALL_LOAD && !setting_up) {
        return refuse(world, signature, "it can be called only once");
    }
    if (signature->kind == RK_CALL_CHECKPOINT && setting_up) {
        return refuse(world, signature, "call load_checkpoint first");
    }
    for (size_t i = 0; setting_up && signature->key && i < world->set_up_key_count; i++) {
        if (world->set_up_keys[i] == signature->key) {
            return refuse(world, signature,
                          "the name was used already, and before load_checkpoint a name may be "
                          "used only once");
        }
    }
    return REKNIT_OK;
}

static void record_order(reknit_world *world, const rk_signature *signature) {
    if (rk_call_is_boundary(signature->kind)) {
        world->stage = signature->kind == RK_CALL_FINALIZE ? RK_STAGE_FINALIZED : RK_STAGE_TRAINING;
        world->flight.checkpoint_due = false;
        world->flight.first_due = 0;
    } else if (signature->key && world->stage == RK_STAGE_SET_UP) {
        world->set_up_keys = rk_grow(world->set_up_keys, &world->set_up_key_capacity,
                                     world->set_up_key_count + 1, sizeof signature->key);
        world->set_up_keys[world->set_up_key_count++] = signature->key;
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
    RK_TRY(rk_arena_take(world, input.length, copy));
    memcpy(world->input.bytes + copy->offset, input.bytes, input.length);
    *span = *copy;
    return REKNIT_OK;
}

static reknit_status publish(reknit_world *world, const rk_call *call, reknit_ticket *ticket) {
    const rk_destination *to = &call->destination;
    rk_request request = {.signature = to->signature, .view = to->view != NULL};
    if (world->traced) {
        rk_site_describe(request.site, call->site, call->return_address);
    }
    rk_span input_copy = {0};
    rk_span local_copy = {0};
    reknit_status status =
        place(world, call->input, rk_type_size(to->signature.type), &request.input, &input_copy);
    if (status == REKNIT_OK) {
        status = place(world, call->local, 1, &request.local, &local_copy);
    }
    if (status == REKNIT_OK) {
        record_order(world, &to->signature);
        *ticket = rk_flight_publish(&world->flight, &request, to);
    }
    rk_arena_retire(world, input_copy);
    rk_arena_retire(world, local_copy);
    return status;
}

/* A wait releases the lock, so the checks are made again after each. */
static reknit_status start(reknit_world *world, const rk_call *call, reknit_ticket *ticket) {
    rk_flight *flight = &world->flight;
    const rk_signature *signature = &call->destination.signature;
    for (;;) {
        rk_flight_collect(world);
        RK_TRY(check_order(world, signature));
        reknit_ticket awaited = flight->started;
        if (rk_flight_is_full(flight)) {
            awaited = flight->completed + 1;
        } else if (!rk_call_is_boundary(signature->kind) || rk_flight_is_empty(flight)) {
            reknit_status status = publish(world, call, ticket);
            /* Memory that calls in flight hold is worth waiting for. */
            if (status != REKNIT_NO_MEMORY || rk_flight_is_empty(flight)) {
                return status;
            }
        }
        RK_TRY(rk_flight_await(world, awaited, world->interruptible));
    }
}

/* Only here does checkpoint_due turn true, or do the active ranks and contributors change: the
 * ranks wait for the same calls, but how far each has collected at that moment depends on timing.
 */
static reknit_status finish(reknit_world *world, reknit_ticket ticket, bool interruptible) {
    rk_flight *flight = &world->flight;
    reknit_status status = rk_flight_await(world, ticket, interruptible);
    if (status == REKNIT_OK && flight->first_due && flight->first_due <= ticket) {
        flight->checkpoint_due = true;
    }
    if (status == REKNIT_OK) {
        flight->waited = RK_MAX(flight->waited, ticket);
    }
    bool finalizing = world->stage == RK_STAGE_FINALIZED && ticket == flight->started;
    if (status == REKNIT_FINISHED && finalizing) {
        return REKNIT_OK;
    }
    return status;
}

/* A program that was built before `site` was added passes a struct that ends there. */
static reknit_status read_options(const reknit_options *given, reknit_options *options,
                                  rk_error *error) {
    if (given) {
        size_t oldest = offsetof(reknit_options, site);
        size_t known = given->struct_size == oldest ? oldest : sizeof *options;
        RK_TRY(rk_check_struct(&given->struct_size, known, "reknit_options", error));
        memcpy(options, given, known);
    }
    return REKNIT_OK;
}

/* In an elastic job, any rank may have to stand in for the root. */
static void choose_broadcast_input(const reknit_world *world, rk_call *call) {
    const rk_destination *to = &call->destination;
    if (to->signature.kind != RK_CALL_BROADCAST || to->signature.root == (uint32_t)world->rank) {
        return;
    }
    if (!world->elastic) {
        call->input = (rk_input){0};
    } else if (!to->view) {
        call->input.bytes = to->recv;
    }
}

reknit_status rk_call_run(reknit_world *world, rk_call *call, const reknit_options *options) {
    reknit_options chosen = {0};
    RK_TRY(rk_world_check_open(world));
    RK_TRY(read_options(options, &chosen, &world->error));
    rk_signature_set_name(&call->destination.signature, chosen.name);
    call->destination.view = chosen.view;
    call->site = chosen.site;
    choose_broadcast_input(world, call);
    RK_TRY(check_arguments(world, call));
    if (chosen.ticket) {
        return start(world, call, chosen.ticket);
    }
    reknit_ticket ticket = 0;
    RK_TRY(start(world, call, &ticket));
    return finish(world, ticket, false);
}

static reknit_status check_ticket(reknit_world *world, reknit_ticket ticket) {
    if (ticket == 0 || ticket > world->flight.started) {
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
    rk_flight_collect(world);
    if (world->flight.completed < ticket && rk_connection_has_closed(&world->connection)) {
        rk_flight_hang_up(world);
    }
    *complete = world->flight.completed >= ticket;
    if (*complete) {
        return REKNIT_OK;
    }
    return rk_world_check_alive(world);
}

reknit_status reknit_test(reknit_ticket ticket, bool *complete, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, test(world, ticket, complete));
}
