/* Each public call, put as an rk_call. */
#include "client/call.h"
#include "client/group.h"
#include "client/scripts.h"
#include "client/world.h"
#include "shm/checksum.h"

/* Only for use in a public function itself. */
#define CALLER __builtin_return_address(0)

/* A value too large for its field stays unknown, and is refused. */
static uint8_t narrowed(unsigned value) {
    return (uint8_t)RK_MIN(value, UINT8_MAX);
}

static rk_call array_call(rk_call_kind kind, const void *send, void *recv, size_t count,
                          reknit_type type, const void *caller) {
    rk_signature signature = {.kind = (uint8_t)kind, .type = narrowed(type), .count = count};
    return (rk_call){.destination = {.signature = signature, .recv = recv},
                     .input.bytes = send,
                     .return_address = caller};
}

static rk_call rows_call(rk_call_kind kind, const void *send, void **recv, size_t *recv_rows,
                         size_t columns, reknit_type type, const void *caller) {
    rk_call call = array_call(kind, send, NULL, columns, type, caller);
    call.destination.gathered = recv;
    call.destination.gathered_rows = recv_rows;
    return call;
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
    rk_call call = array_call(RK_CALL_BROADCAST, send, recv, count, type, CALLER);
    call.root = root;
    return run(world, &call, options);
}

reknit_status reknit_allgather(const void *send, void *recv, size_t count, reknit_type type,
                               reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_ALLGATHER, send, recv, count, type, CALLER);
    return run(world, &call, options);
}

reknit_status reknit_allgatherv(const void *send, void **recv, size_t *recv_rows, size_t rows,
                                size_t columns, reknit_type type, reknit_world *world,
                                const reknit_options *options) {
    rk_call call = rows_call(RK_CALL_ALLGATHERV, send, recv, recv_rows, columns, type, CALLER);
    call.rows = rows;
    return run(world, &call, options);
}

reknit_status reknit_send(const void *send, size_t count, reknit_type type, int to,
                          reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_SEND, send, NULL, count, type, CALLER);
    call.root = to;
    return run(world, &call, options);
}

reknit_status reknit_recv(void *recv, size_t count, reknit_type type, int source,
                          reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_RECV, NULL, recv, count, type, CALLER);
    call.root = source;
    return run(world, &call, options);
}

reknit_status reknit_reduce(const void *send, void *recv, size_t count, reknit_type type,
                            reknit_op op, int root, reknit_world *world,
                            const reknit_options *options) {
    rk_call call = array_call(RK_CALL_REDUCE, send, recv, count, type, CALLER);
    call.destination.signature.op = narrowed(op);
    call.root = root;
    return run(world, &call, options);
}

reknit_status reknit_reduce_scatter(const void *send, void *recv, size_t count, reknit_type type,
                                    reknit_op op, reknit_world *world,
                                    const reknit_options *options) {
    rk_call call = array_call(RK_CALL_REDUCE_SCATTER, send, recv, count, type, CALLER);
    call.destination.signature.op = narrowed(op);
    return run(world, &call, options);
}

reknit_status reknit_reduce_scatterv(const void *send, void *recv, const size_t *counts,
                                     reknit_type type, reknit_op op, reknit_world *world,
                                     const reknit_options *options) {
    rk_call call = array_call(RK_CALL_REDUCE_SCATTER, send, recv, 1, type, CALLER);
    call.destination.signature.op = narrowed(op);
    call.uneven = true;
    call.block_rows = counts;
    return run(world, &call, options);
}

reknit_status reknit_alltoall(const void *send, void *recv, size_t count, reknit_type type,
                              reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_ALLTOALL, send, recv, count, type, CALLER);
    return run(world, &call, options);
}

reknit_status reknit_alltoallv(const void *send, const size_t *send_rows, void **recv,
                               size_t *recv_rows, size_t columns, reknit_type type,
                               reknit_world *world, const reknit_options *options) {
    rk_call call = rows_call(RK_CALL_ALLTOALLV, send, recv, recv_rows, columns, type, CALLER);
    call.uneven = true;
    call.block_rows = send_rows;
    return run(world, &call, options);
}

reknit_status reknit_gather(const void *send, void *recv, size_t count, reknit_type type, int root,
                            reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_GATHER, send, recv, count, type, CALLER);
    call.root = root;
    return run(world, &call, options);
}

reknit_status reknit_gatherv(const void *send, void **recv, size_t *recv_rows, size_t rows,
                             size_t columns, reknit_type type, int root, reknit_world *world,
                             const reknit_options *options) {
    rk_call call = rows_call(RK_CALL_GATHERV, send, recv, recv_rows, columns, type, CALLER);
    call.rows = rows;
    call.root = root;
    return run(world, &call, options);
}

reknit_status reknit_scatter(const void *send, void *recv, size_t count, reknit_type type, int root,
                             reknit_world *world, const reknit_options *options) {
    rk_call call = array_call(RK_CALL_SCATTER, send, recv, count, type, CALLER);
    call.root = root;
    return run(world, &call, options);
}

reknit_status reknit_split(int color, int key, reknit_group **group, reknit_world *world,
                           const reknit_options *options) {
    rk_split_choice choice = {color, key};
    rk_call call = array_call(RK_CALL_ALLGATHER, &choice, NULL, sizeof choice / sizeof(int32_t),
                              REKNIT_INT32, CALLER);
    call.destination.split = group;
    RK_TRY(rk_world_enter(world));
    if (!group) {
        return rk_world_leave(world,
                              RK_FAIL(&world->error, REKNIT_INVALID, "split: `group` is NULL"));
    }
    return rk_world_leave(world, rk_call_run(world, &call, options));
}

reknit_status reknit_barrier(reknit_world *world, const reknit_options *options) {
    rk_call call = {.destination.signature.kind = RK_CALL_BARRIER, .return_address = CALLER};
    return run(world, &call, options);
}

reknit_status reknit_finalize(reknit_world *world, const reknit_options *options) {
    rk_call call = {.destination.signature.kind = RK_CALL_FINALIZE, .return_address = CALLER};
    rk_report_exit_code_later();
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
        rk_call call = {.destination = {.signature.kind = RK_CALL_LOAD,
                                        .state = state,
                                        .inherited = &world->inherited},
                        .return_address = CALLER};
        status = rk_call_run(world, &call, options);
    }
    return rk_world_leave(world, status);
}

reknit_status reknit_compare_by(uint64_t digest, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    world->shared_digest = digest | 1;
    return rk_world_leave(world, REKNIT_OK);
}

/* The sidecar sees only the first process's shared part, so with several each hashes its own. */
static uint64_t take_shared_digest(reknit_world *world, const reknit_state *state) {
    uint64_t given = world->shared_digest;
    world->shared_digest = 0;
    return given == 0 && world->processes > 1 && state->shared
               ? rk_checksum_bytes(0, state->shared, state->shared_size) | 1
               : given;
}

static reknit_status save(const reknit_state *state, uint8_t type, const void *caller,
                          reknit_world *world, const reknit_options *options) {
    RK_TRY(rk_world_enter(world));
    reknit_status status = check_state(world, state);
    if (status == REKNIT_OK) {
        rk_call call = {
            .destination.signature = {.kind = RK_CALL_CHECKPOINT,
                                      .type = type,
                                      .op = type && world->live.table.sizes.partial > 0,
                                      .count = state->step},
            .input = {state->shared, state->shared_size},
            .local = {state->local, state->local_size},
            .shared_digest = take_shared_digest(world, state),
            .return_address = caller,
        };
        status = rk_call_run(world, &call, options);
    }
    return rk_world_leave(world, status);
}

reknit_status reknit_checkpoint(const reknit_state *state, reknit_world *world,
                                const reknit_options *options) {
    return save(state, 0, CALLER, world, options);
}

reknit_status reknit_boundary(const reknit_state *state, reknit_world *world,
                              const reknit_options *options) {
    return save(state, RK_BOUNDARY_TYPE, CALLER, world, options);
}
