#include "collectives/blocks.h"

#include <inttypes.h>
#include <string.h>

#include "base/copy.h"
#include "base/gathered.h"

/* Low enough that the lengths of all ranks add up without overflow. */
#define MAX_BLOCK_BYTES (SIZE_MAX / 2 / RK_MAX_WORKERS)

size_t rk_blocks_small_limit(const rk_collective_call *call) {
    return call->signature.kind == RK_CALL_BROADCAST ? RK_SMALL_BROADCAST_BYTES
                                                     : RK_SMALL_TOTAL_BYTES / call->size;
}

size_t rk_blocks_implied_length(const rk_collective_call *call, uint32_t rank) {
    const rk_signature *signature = &call->signature;
    bool has_input = signature->kind == RK_CALL_ALLREDUCE || signature->kind == RK_CALL_ALLGATHER ||
                     (signature->kind == RK_CALL_BROADCAST && rank == signature->root);
    return has_input ? rk_signature_bytes(signature) : 0;
}

static bool length_fits(const rk_collective_call *call, uint32_t rank, uint64_t length) {
    if (call->signature.kind != RK_CALL_ALLGATHERV) {
        return length == rk_blocks_implied_length(call, rank);
    }
    size_t row = rk_signature_bytes(&call->signature);
    return length == 0 || (length <= MAX_BLOCK_BYTES && row > 0 && length % row == 0);
}

reknit_status rk_blocks_check_length(const rk_collective_call *call, uint32_t rank, uint64_t length,
                                     rk_error *error) {
    if (!length_fits(call, rank, length)) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "rank %" PRIu32 " cannot have an input of %" PRIu64 " bytes in %s", rank,
                       length, rk_signature_describe(&call->signature).text);
    }
    return REKNIT_OK;
}

reknit_status rk_blocks_lay_out(rk_collective *collective, rk_error *error) {
    const rk_collective_call *call = &collective->call;
    bool gathers =
        call->signature.kind == RK_CALL_ALLGATHER || call->signature.kind == RK_CALL_ALLGATHERV;
    size_t header = gathers ? rk_gathered_blocks_offset(call->size) : 0;
    size_t length = header;
    for (uint32_t rank = 0; rank < call->size; rank++) {
        rk_block *block = &collective->blocks[rank];
        block->offset = gathers ? length : 0;
        length = RK_MAX(length, block->offset + block->length);
    }
    RK_TRY(call->allocate(call->context, length, &collective->result, error));
    if (length == 0) {
        collective->result = collective->scratch; /* memcpy takes no NULL, even for 0 bytes */
    }
    if (gathers) {
        memset(collective->result, 0, header);
        for (uint32_t rank = 0; rank < call->size; rank++) {
            uint64_t block_length = collective->blocks[rank].length;
            memcpy(collective->result + rank * sizeof block_length, &block_length,
                   sizeof block_length);
        }
    }
    return REKNIT_OK;
}

void rk_blocks_deliver(rk_collective *collective) {
    const rk_signature *signature = &collective->call.signature;
    bool reduces = signature->kind == RK_CALL_ALLREDUCE;
    for (uint32_t rank = 0; rank < collective->call.size; rank++) {
        const rk_block *block = &collective->blocks[rank];
        if (reduces && rank > 0) {
            collective->kernels.combine(signature->type, signature->op, collective->result,
                                        block->arrived, signature->count);
        } else if (block->arrived) {
            rk_copy(collective->result + block->offset, block->arrived, block->length);
        }
    }
    if (reduces && signature->op == REKNIT_AVG) {
        collective->kernels.divide(signature->type, collective->result, signature->count,
                                   collective->call.size * collective->call.inputs_per_rank);
    }
}

reknit_status rk_blocks_place(rk_collective *collective, rk_range awaited, size_t length,
                              uint8_t **place, rk_error *error) {
    if (length != awaited.length) {
        return RK_FAIL(error, REKNIT_INVALID, "rank %" PRIu32 " sent %zu bytes where %zu were due",
                       rk_rank_before(collective, 1), length, awaited.length);
    }
    *place = collective->result + awaited.offset;
    return REKNIT_OK;
}
