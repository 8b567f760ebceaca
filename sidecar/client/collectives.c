/* Each public call, put as an rk_call. */
#include "client/call.h"
#include "client/world.h"

/* Only for use in a public function itself. */
#define CALLER __builtin_return_address(0)

/* A value too large for its field stays unknown, and is refused. */
static uint8_t narrowed(unsigned value) {
    return (uint8_t)RK_MIN(value, UINT8_MAX);
}

/* The length wraps only for a count that rk_signature_check refuses. */
static rk_call array_call(rk_call_kind kind, const void *send, void *recv, size_t count,
                          reknit_type type, const void *caller) {
    rk_signature signature = {.kind = (uint8_t)kind, .type = narrowed(type), .count = count};
    return (rk_call){.destination = {.signature = signature, .recv = recv},
                     .input = {send, count * rk_type_size(type)},
                     .return_address = caller};
}

static reknit_status run(reknit_world *world, rk_call *call, const reknit_options *options) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, rk_call_run(world, call, options));
}

reknit_status reknit_allreduce(const void *send, void *recv, size_t count, reknit_type type,
                               reknit_op op, reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_ALLREDUCE, send, recv, count, type, CALLER);
    call.destination.signature.op = narrowed(op);
    return run(world, &call, options);
}

reknit_status reknit_broadcast(const void *send, void *recv, size_t count, reknit_type type,
                               int root, reknit_world *world, const reknit_options *options) {
    RK_TRY(rk_world_enter(world));
    if (root < 0) {
        return rk_world_leave(world,
                              RK_FAIL(&world->error, REKNIT_INVALID,
                                      "root %d is not a rank from 0 to %d", root, world->size - 1));
    }
    rk_call call = array_call(RK_CALL_BROADCAST, send, recv, count, type, CALLER);
    call.destination.signature.root = (uint32_t)root;
    return rk_world_leave(world, rk_call_run(world, &call, options));
}

reknit_status reknit_allgather(const void *send, void *recv, size_t count, reknit_type type,
                               reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_ALLGATHER, send, recv, count, type, CALLER);
    return run(world, &call, options);
}

static reknit_status gather_rows(reknit_world *world, rk_call *call, size_t rows,
                                 const reknit_options *options) {
    const rk_destination *to = &call->destination;
    if (!to->gathered || !to->gathered_rows) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "allgather: `recv` or `recv_rows` is NULL");
    }
    if (to->signature.count == 0) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "allgather: a row needs at least 1 element");
    }
    if (__builtin_mul_overflow(call->input.length, rows, &call->input.length)) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "allgather: %zu rows are too many", rows);
    }
    return rk_call_run(world, call, options);
}

reknit_status reknit_allgatherv(const void *send, void **recv, size_t *recv_rows, size_t rows,
                                size_t columns, reknit_type type, reknit_world *world,
                                const reknit_options *options) {
    rk_call call = array_call(RK_CALL_ALLGATHERV, send, NULL, columns, type, CALLER);
    call.destination.gathered = recv;
    call.destination.gathered_rows = recv_rows;
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, gather_rows(world, &call, rows, options));
}

reknit_status reknit_barrier(reknit_world *world, const reknit_options *options) {
    rk_call call = {.destination.signature.kind = RK_CALL_BARRIER, .return_address = CALLER};
    return run(world, &call, options);
}

reknit_status reknit_finalize(reknit_world *world, const reknit_options *options) {
    rk_call call = {.destination.signature.kind = RK_CALL_FINALIZE, .return_address = CALLER};
    return run(world, &call, options);
}

static reknit_status check_state(reknit_world *world, const reknit_state *state) {
    return rk_check_struct(state ? &state->struct_size : NULL, sizeof *state, "reknit_state",
                           &world->error);
}

reknit_status reknit_load_checkpoint(reknit_state *state, reknit_world *world,
                                     const reknit_options *options) {
    RK_TRY(rk_world_enter(world));
    reknit_status status = check_state(world, state);
    if (status == REKNIT_OK) {
        rk_call call = {.destination = {.signature.kind = RK_CALL_LOAD, .state = state},
                        .return_address = CALLER};
        status = rk_call_run(world, &call, options);
    }
    return rk_world_leave(world, status);
}

reknit_status reknit_checkpoint(const reknit_state *state, reknit_world *world,
                                const reknit_options *options) {
    RK_TRY(rk_world_enter(world));
    reknit_status status = check_state(world, state);
    if (status == REKNIT_OK) {
        rk_call call = {
            .destination.signature = {.kind = RK_CALL_CHECKPOINT, .count = state->step},
            .input = {state->shared, state->shared_size},
            .local = {state->local, state->local_size},
            .return_address = CALLER,
        };
        status = rk_call_run(world, &call, options);
    }
    return rk_world_leave(world, status);
}
