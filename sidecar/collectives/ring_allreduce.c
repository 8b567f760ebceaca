/* The pipelined ring, for a large allreduce.
 *
 * The array is cut into segments, a segment into one block for each rank, and a block into chunks.
 * A segment takes 2 * (size - 1) steps. In step t a rank sends block rank - t and receives block
 * rank - 1 - t, which it sends on in the next step. In the first half of the steps it adds its
 * input to what arrives; in the second half finished blocks go round. Blocks are short, so a chunk
 * is still in the cache when it is sent on, and have several chunks, so that one travels while
 * another is reduced.
 *
 * Partial results lie in the result itself. A finished chunk overwrites one only after the next
 * rank has read that, since the finished chunk was made from it. */
#include "collectives/blocks.h"

enum {
    MAX_CHUNKS_PER_BLOCK = 2,
    CACHE_LINE = 64
};

static size_t divide_up(size_t amount, size_t divisor) {
    return (amount + divisor - 1) / divisor;
}

static size_t steps_per_segment(const rk_collective *collective) {
    return 2 * ((size_t)collective->call.size - 1);
}

static size_t step_of(const rk_collective *collective, size_t piece) {
    return piece / collective->ring_allreduce.chunks_per_block % steps_per_segment(collective);
}

/* What the rank that is `behind` this one sends as its piece number `piece`. It may be empty. */
static rk_range chunk_of(const rk_collective *collective, size_t piece, size_t behind) {
    const rk_ring_allreduce_state *state = &collective->ring_allreduce;
    size_t segment = piece / state->chunks_per_block / steps_per_segment(collective);
    size_t block = segment * collective->call.size +
                   rk_rank_before(collective, behind + step_of(collective, piece));
    size_t chunk = block * state->chunks_per_block + piece % state->chunks_per_block;
    size_t total = collective->call.input_length;
    size_t offset = RK_MIN(chunk * state->chunk_bytes, total);
    return (rk_range){offset, RK_MIN(state->chunk_bytes, total - offset)};
}

static reknit_status start(rk_collective *collective, rk_error *error) {
    (void)error;
    size_t total = collective->call.input_length;
    size_t ranks = collective->call.size;
    size_t chunks_per_rank = divide_up(total, ranks * RK_CHUNK_BYTES);
    size_t chunks_per_block = RK_MIN(chunks_per_rank, (size_t)MAX_CHUNKS_PER_BLOCK);
    size_t segments = divide_up(chunks_per_rank, chunks_per_block);
    size_t chunks = segments * ranks * chunks_per_block;
    collective->ring_allreduce = (rk_ring_allreduce_state){
        .chunk_bytes = divide_up(total, chunks * CACHE_LINE) * CACHE_LINE,
        .chunks_per_block = chunks_per_block,
        .pieces = segments * steps_per_segment(collective) * chunks_per_block,
    };
    return REKNIT_OK;
}

static bool next_send(const rk_collective *collective, rk_piece *piece) {
    const rk_ring_allreduce_state *state = &collective->ring_allreduce;
    bool from_input = step_of(collective, state->sent) == 0;
    bool has_arrived = state->sent < state->received + state->chunks_per_block;
    if (state->sent == state->pieces || !(from_input || has_arrived)) {
        return false;
    }
    rk_range chunk = chunk_of(collective, state->sent, 0);
    piece->peer = rk_rank_after(collective, 1);
    piece->bytes = (from_input ? collective->call.input : collective->result) + chunk.offset;
    piece->length = chunk.length;
    piece->zero_copy = true;
    return true;
}

static void sent(rk_collective *collective) {
    collective->ring_allreduce.sent++;
}

static bool next_receive(const rk_collective *collective, uint32_t *peer) {
    *peer = rk_rank_before(collective, 1);
    return collective->ring_allreduce.received < collective->ring_allreduce.pieces;
}

static reknit_status place(rk_collective *collective, size_t length, uint8_t **where,
                           rk_error *error) {
    rk_range chunk = chunk_of(collective, collective->ring_allreduce.received, 1);
    return rk_blocks_place(collective, chunk, length, where, error);
}

static reknit_status received(rk_collective *collective, rk_error *error) {
    (void)error;
    const rk_collective_call *call = &collective->call;
    const rk_signature *signature = &call->signature;
    size_t piece = collective->ring_allreduce.received++;
    size_t contributors = step_of(collective, piece) + 2; /* with this rank */
    rk_range chunk = chunk_of(collective, piece, 1);
    uint8_t *values = collective->result + chunk.offset;
    size_t count = chunk.length / rk_type_size(signature->type);
    if (contributors <= call->size) {
        collective->kernels.combine(signature->type, signature->op, values,
                                    call->input + chunk.offset, count);
    }
    if (contributors == call->size && signature->op == REKNIT_AVG) {
        collective->kernels.divide(signature->type, values, count,
                                   call->size * call->inputs_per_rank);
    }
    return REKNIT_OK;
}

size_t rk_ring_allreduce_settled(const rk_collective *collective) {
    const rk_ring_allreduce_state *state = &collective->ring_allreduce;
    size_t segments = state->received / state->chunks_per_block / steps_per_segment(collective);
    size_t segment_bytes = collective->call.size * state->chunks_per_block * state->chunk_bytes;
    return RK_MIN(segments * segment_bytes, collective->call.input_length);
}

const rk_algorithm rk_ring_allreduce = {start, next_send, sent, next_receive, place, received};
