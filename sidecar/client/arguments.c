#include "client/arguments.h"

#include <string.h>

#include "base/memory.h"
#include "client/gpu/communicator.h"
#include "client/group.h"
#include "client/live/resident_results.h"
#include "client/scripts.h"
#include "client/world.h"

static reknit_status refuse(reknit_world *world, const rk_call *call, const char *why) {
    return rk_call_refuse(&call->destination.signature, why, &world->error);
}

/* A program that was built before a field was added passes a struct that ends there. */
static reknit_status read_options(const reknit_options *given, reknit_options *options,
                                  rk_error *error) {
    if (given) {
        size_t size = given->struct_size;
        bool older =
            size == offsetof(reknit_options, site) || size == offsetof(reknit_options, group) ||
            size == offsetof(reknit_options, stream) || size == offsetof(reknit_options, flags);
        size_t known = older ? size : sizeof *options;
        RK_TRY(rk_check_struct(&given->struct_size, known, "reknit_options", error));
        memcpy(options, given, known);
    }
    return REKNIT_OK;
}

static reknit_status apply_options(reknit_world *world, rk_call *call,
                                   const reknit_options *given) {
    reknit_options options = {0};
    RK_TRY(read_options(given, &options, &world->error));
    if (options.group && !rk_groups_have(world, options.group)) {
        return RK_FAIL(&world->error, REKNIT_INVALID,
                       "the options' group is not one of this world");
    }
    rk_signature_set_name(&call->destination.signature, options.name);
    call->destination.among = options.group ? options.group : &world->everyone;
    call->destination.view = options.view;
    call->ticket = options.ticket;
    call->blocking = options.waits || !options.ticket;
    call->site = options.site;
    call->stream = call->destination.stream = options.stream;
    call->is_final_state = options.flags == REKNIT_FINAL_STATE &&
                           call->destination.signature.kind == RK_CALL_CHECKPOINT;
    call->is_last_boundary =
        call->is_final_state || (options.flags == REKNIT_LAST_BOUNDARY &&
                                 rk_signature_is_boundary(&call->destination.signature));
    call->destination.resident = options.flags == REKNIT_RESIDENT_RESULT;
    call->takes_any_size =
        options.flags == REKNIT_ANY_SIZE && call->destination.signature.kind == RK_CALL_LOAD;
    if (options.flags > REKNIT_LENT_RESULT && !call->is_last_boundary && !call->takes_any_size &&
        !call->destination.resident) {
        return refuse(world, call, "the options have a flag that is not for this call");
    }
    if (options.flags == REKNIT_LENT_RESULT) {
        if (!rk_call_can_be_chunked(&call->destination)) {
            return refuse(
                world, call,
                "only the world's allreduce and broadcast, with no view, can lend a result");
        }
        call->destination.lent_result = call->destination.recv;
    }
    call->destination.on_device = options.on_device;
    return REKNIT_OK;
}

static reknit_status check_signature(reknit_world *world, rk_call *call) {
    rk_signature *signature = &call->destination.signature;
    uint32_t size = call->destination.among->size;
    if (call->root < 0) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "%s %d is not a rank from 0 to %u",
                       rk_call_is_paired(signature->kind) ? "peer" : "root", call->root, size - 1);
    }
    signature->root = (uint32_t)call->root;
    return rk_signature_check(signature, size, &world->error);
}

static reknit_status check_options(reknit_world *world, const rk_call *call) {
    const rk_destination *to = &call->destination;
    unsigned kind = to->signature.kind;
    if (rk_call_ends_segment(kind) && (to->signature.key || to->among->id)) {
        return refuse(world, call,
                      to->signature.key ? "only collectives take a name"
                                        : "only collectives take a group");
    }
    bool has_view = kind == RK_CALL_ALLREDUCE || kind == RK_CALL_BROADCAST ||
                    (kind == RK_CALL_ALLGATHER && !to->split);
    if (to->view && (!has_view || to->among->id)) {
        return refuse(world, call,
                      has_view ? "a call in a group has no view" : "this call has no view");
    }
    bool host_only = to->view || to->split || rk_call_has_rows(kind) || rk_call_ends_segment(kind);
    if (to->on_device && host_only) {
        return refuse(world, call,
                      to->view ? "a call on the device has no view"
                               : "this call takes only host memory");
    }
    if (world->elastic && (to->split || rk_call_is_addressed(kind))) {
        return rk_world_check_fixed(world, to->split ? "split"
                                                     : rk_signature_describe(&to->signature).text);
    }
    return REKNIT_OK;
}

/* Saturates, at a size that nothing has room for. */
static size_t times(size_t a, size_t b) {
    size_t product = 0;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static reknit_status measure_blocks(reknit_world *world, rk_call *call, size_t row) {
    rk_destination *to = &call->destination;
    if (call->uneven && !call->block_rows) {
        return refuse(world, call, "the array of the blocks' sizes is NULL");
    }
    call->lengths = rk_allocate(to->among->size, sizeof *call->lengths);
    size_t total = 0;
    for (uint32_t rank = 0; rank < to->among->size; rank++) {
        size_t length = times(row, call->uneven ? call->block_rows[rank] : 1);
        call->lengths[rank] = length;
        total += RK_MIN(length, SIZE_MAX - total);
    }
    call->input.length = total;
    if (to->signature.kind != RK_CALL_REDUCE_SCATTER) {
        return REKNIT_OK;
    }
    to->length = call->lengths[to->among->rank];
    to->signature.count = total / rk_type_size(to->signature.type);
    return check_signature(world, call);
}

/* In an elastic job, any rank may have to stand in for the root. */
static void choose_broadcast_input(const reknit_world *world, rk_call *call) {
    if (!world->elastic) {
        call->input = (rk_input){0};
    } else if (!call->destination.view) {
        call->input.bytes = call->destination.recv;
    }
}

static reknit_status set_sizes(rk_call *call, size_t input, size_t result) {
    call->input.length = input;
    call->destination.length = result;
    return REKNIT_OK;
}

static bool is_root(const rk_destination *to) {
    return to->signature.root == to->among->rank;
}

static reknit_status measure(reknit_world *world, rk_call *call) {
    const rk_destination *to = &call->destination;
    size_t one = rk_signature_bytes(&to->signature);
    size_t all = one * to->among->size;
    switch (to->signature.kind) {
    case RK_CALL_ALLREDUCE:
    case RK_CALL_BROADCAST:
        return set_sizes(call, one, one);
    case RK_CALL_ALLGATHER:
        return set_sizes(call, one, all);
    case RK_CALL_ALLGATHERV:
    case RK_CALL_GATHERV:
        return set_sizes(call, times(one, call->rows), 0);
    case RK_CALL_SEND:
        return set_sizes(call, one, 0);
    case RK_CALL_RECV:
        return set_sizes(call, 0, one);
    case RK_CALL_REDUCE:
        return set_sizes(call, one, is_root(to) ? one : 0);
    case RK_CALL_ALLTOALL:
        return set_sizes(call, all, all);
    case RK_CALL_GATHER:
        return set_sizes(call, one, is_root(to) ? all : 0);
    case RK_CALL_SCATTER:
        return set_sizes(call, is_root(to) ? all : 0, one);
    case RK_CALL_REDUCE_SCATTER:
    case RK_CALL_ALLTOALLV:
        return measure_blocks(world, call, one);
    case RK_CALL_CHECKPOINT: /* a worker keeps the shared part of its first process alone */
        return set_sizes(call, reknit_local_rank(world) == 0 ? call->input.length : 0, 0);
    default:
        return REKNIT_OK;
    }
}

static reknit_status check_rows(reknit_world *world, rk_call *call) {
    rk_destination *to = &call->destination;
    if (to->signature.kind == RK_CALL_GATHERV && !is_root(to)) {
        to->gathered = NULL;
    } else if (!to->gathered || !to->gathered_rows) {
        return refuse(world, call, "`recv` or `recv_rows` is NULL");
    }
    if (to->signature.count == 0) {
        return refuse(world, call, "a row needs at least 1 element");
    }
    if (call->input.length == SIZE_MAX) {
        return refuse(world, call, "the rows are too many");
    }
    return REKNIT_OK;
}

static reknit_status check_resident(reknit_world *world, rk_call *call) {
    rk_destination *to = &call->destination;
    if (to->signature.kind != RK_CALL_ALLREDUCE || to->among->id || !to->on_device ||
        !rk_communicator_carries(&to->signature)) {
        return refuse(
            world, call,
            "only the world's allreduce, on the device and by NCCL, has a resident result");
    }
    if (rk_ranges_overlap(call->input.bytes, call->input.length, to->recv, to->length)) {
        return refuse(world, call, "a resident result must not overlap the input");
    }
    if (!rk_resident_results_allow(world, to->recv, to->length)) {
        return refuse(world, call, "reknit_can_be_resident does not allow a resident result here");
    }
    to->lent_result = to->recv;
    return REKNIT_OK;
}

reknit_status rk_call_prepare(reknit_world *world, rk_call *call, const reknit_options *options) {
    const rk_destination *to = &call->destination;
    RK_TRY(apply_options(world, call, options));
    RK_TRY(check_signature(world, call));
    RK_TRY(measure(world, call));
    RK_TRY(check_options(world, call));
    if (to->signature.kind == RK_CALL_BROADCAST && !is_root(to)) {
        choose_broadcast_input(world, call);
    }
    if (rk_call_has_rows(to->signature.kind)) {
        RK_TRY(check_rows(world, call));
    }
    if (to->length > 0 && !to->recv && !to->view && !to->split) {
        return refuse(world, call, "`recv` is NULL");
    }
    if ((call->input.length && !call->input.bytes) || (call->local.length && !call->local.bytes)) {
        return refuse(world, call, "the input is NULL");
    }
    call->destination.on_device &= call->input.length > 0 || to->length > 0;
    return to->resident ? check_resident(world, call) : REKNIT_OK;
}
