/* Chooses a call's algorithm, and does what is the same for all of them. */
#include "collectives/collective.h"

#include <stdlib.h>

#include "base/memory.h"
#include "collectives/blocks.h"

rk_collective *rk_collective_create(void) {
    rk_collective *collective = rk_allocate(1, sizeof *collective);
    collective->scratch = rk_allocate(RK_SCRATCH_BYTES, 1);
    collective->kernels = rk_kernels_fastest();
    return collective;
}

void rk_collective_destroy(rk_collective *collective) {
    if (collective) {
        free(collective->scratch);
        free(collective);
    }
}

/* From the signature and the size alone, so that all ranks choose alike. */
static const rk_algorithm *choose(const rk_collective_call *call) {
    if (call->signature.kind == RK_CALL_ALLGATHERV ||
        rk_blocks_implied_length(call, call->signature.root) <= rk_blocks_small_limit(call)) {
        return &rk_dissemination;
    }
    bool reduces = call->signature.kind == RK_CALL_ALLREDUCE && call->size > 1;
    return reduces ? &rk_ring_allreduce : &rk_ring_pass;
}

/* After a failure the collective stays idle, and is not done. */
static reknit_status stop_unless_ok(rk_collective *collective, reknit_status status) {
    if (status != REKNIT_OK) {
        collective->algorithm = NULL;
    }
    return status;
}

/* An algorithm that awaits nothing can send all that it has left. */
static bool is_exhausted(const rk_collective *collective) {
    rk_piece piece;
    uint32_t peer;
    return !collective->algorithm->next_receive(collective, &peer) &&
           !collective->algorithm->next_send(collective, &piece);
}

static void hand_over_if_due(rk_collective *collective) {
    if (collective->afterwards && is_exhausted(collective)) {
        collective->algorithm = collective->afterwards;
        collective->afterwards = NULL;
        rk_error error;
        reknit_status status = collective->algorithm->start(collective, &error);
        RK_ASSERT(status == REKNIT_OK); /* only a ring pass takes over, and its start cannot fail */
    }
}

reknit_status rk_collective_start(rk_collective *collective, const rk_collective_call *call,
                                  rk_error *error) {
    RK_ASSERT(call->rank < call->size && call->size <= RK_MAX_WORKERS);
    collective->call = *call;
    collective->call.inputs_per_rank = RK_MAX(call->inputs_per_rank, 1);
    collective->flags = call->flags;
    collective->algorithm = collective->afterwards = NULL;
    collective->offering = false;
    if (call->input_length == 0) {
        collective->call.input = collective->scratch; /* memcpy takes no NULL, even for 0 bytes */
    }
    RK_TRY(rk_blocks_check_length(call, call->rank, call->input_length, error));
    if (call->signature.kind != RK_CALL_ALLGATHERV) {
        for (uint32_t rank = 0; rank < call->size; rank++) {
            collective->blocks[rank] = (rk_block){.length = rk_blocks_implied_length(call, rank)};
        }
        RK_TRY(rk_blocks_lay_out(collective, error));
    }
    collective->algorithm = choose(call);
    RK_TRY(stop_unless_ok(collective, collective->algorithm->start(collective, error)));
    hand_over_if_due(collective);
    return REKNIT_OK;
}

bool rk_collective_next_send(rk_collective *collective, rk_piece *piece) {
    if (!collective->algorithm) {
        return false;
    }
    if (!collective->offering) {
        collective->offered = (rk_piece){0};
        collective->offering = collective->algorithm->next_send(collective, &collective->offered);
        collective->offered.flags = collective->flags;
    }
    *piece = collective->offered;
    return collective->offering;
}

void rk_collective_sent(rk_collective *collective) {
    RK_ASSERT(collective->offering);
    collective->offering = false;
    if (collective->algorithm) {
        collective->algorithm->sent(collective);
        hand_over_if_due(collective);
    }
}

bool rk_collective_next_receive(const rk_collective *collective, uint32_t *peer) {
    return collective->algorithm && collective->algorithm->next_receive(collective, peer);
}

reknit_status rk_collective_place(rk_collective *collective, size_t length, uint8_t **place,
                                  rk_error *error) {
    RK_ASSERT(collective->algorithm);
    collective->placed_length = length;
    return collective->algorithm->place(collective, length, place, error);
}

reknit_status rk_collective_received(rk_collective *collective, uint8_t flags, rk_error *error) {
    RK_ASSERT(collective->algorithm);
    collective->flags |= flags;
    RK_TRY(stop_unless_ok(collective, collective->algorithm->received(collective, error)));
    hand_over_if_due(collective);
    return REKNIT_OK;
}

size_t rk_collective_settled(const rk_collective *collective) {
    return collective->algorithm == &rk_ring_allreduce ? rk_ring_allreduce_settled(collective) : 0;
}

bool rk_collective_done(const rk_collective *collective) {
    return collective->algorithm && is_exhausted(collective);
}

uint8_t rk_collective_flags(const rk_collective *collective) {
    return collective->flags;
}
