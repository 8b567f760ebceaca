/* Passes every rank's block once round the ring, for a large broadcast or allgather.
 *
 * In step t of size - 1, a rank sends the block of rank - t and receives that of rank - 1 - t. A
 * block goes in chunks, each sent on as soon as it has arrived. A block with nothing to pass is
 * still one empty piece, so that every rank hears from every other. */
#include "base/copy.h"
#include "collectives/blocks.h"

static size_t length_to_pass(const rk_block *block) {
    return block->arrived ? 0 : block->length;
}

/* The block and the chunk that the rank `behind` this one sends at `cursor`. */
static const rk_block *block_at(const rk_collective *collective, rk_ring_cursor cursor,
                                size_t behind) {
    return &collective->blocks[rk_rank_before(collective, behind + cursor.step)];
}

static rk_range chunk_at(const rk_collective *collective, rk_ring_cursor cursor, size_t behind) {
    const rk_block *block = block_at(collective, cursor, behind);
    size_t left = length_to_pass(block) - cursor.offset;
    return (rk_range){block->offset + cursor.offset, RK_MIN(left, (size_t)RK_CHUNK_BYTES)};
}

static void advance(const rk_collective *collective, rk_ring_cursor *cursor, size_t behind) {
    cursor->offset += RK_CHUNK_BYTES;
    if (cursor->offset >= length_to_pass(block_at(collective, *cursor, behind))) {
        *cursor = (rk_ring_cursor){.step = cursor->step + 1};
    }
}

/* A rank may be done, and its input changed, while its own block is still on its way. So each chunk
 * of that is sent from the result, and copied there just before. */
static void copy_own_chunk(rk_collective *collective) {
    rk_ring_cursor cursor = collective->ring_pass.sent;
    if (cursor.step == 0) {
        rk_range chunk = chunk_at(collective, cursor, 0);
        rk_copy(collective->result + chunk.offset, collective->call.input + cursor.offset,
                chunk.length);
    }
}

static reknit_status start(rk_collective *collective, rk_error *error) {
    (void)error;
    collective->ring_pass = (rk_ring_pass_state){0};
    if (collective->call.size == 1) {
        collective->blocks[0].arrived = collective->call.input;
        rk_blocks_deliver(collective); /* a lone worker's average is still over its processes */
    } else {
        copy_own_chunk(collective);
    }
    return REKNIT_OK;
}

static bool next_send(const rk_collective *collective, rk_piece *piece) {
    rk_ring_cursor next = collective->ring_pass.sent;
    rk_ring_cursor awaited = collective->ring_pass.received;
    bool has_arrived = next.step <= awaited.step ||
                       (next.step == awaited.step + 1 && next.offset < awaited.offset);
    if (next.step == collective->call.size - 1 || !has_arrived) {
        return false;
    }
    rk_range chunk = chunk_at(collective, next, 0);
    piece->peer = rk_rank_after(collective, 1);
    piece->bytes = collective->result + chunk.offset;
    piece->length = chunk.length;
    piece->zero_copy = true;
    return true;
}

static void sent(rk_collective *collective) {
    advance(collective, &collective->ring_pass.sent, 0);
    copy_own_chunk(collective);
}

static bool next_receive(const rk_collective *collective, uint32_t *peer) {
    *peer = rk_rank_before(collective, 1);
    return collective->ring_pass.received.step < collective->call.size - 1;
}

static reknit_status place(rk_collective *collective, size_t length, uint8_t **where,
                           rk_error *error) {
    rk_range chunk = chunk_at(collective, collective->ring_pass.received, 1);
    return rk_blocks_place(collective, chunk, length, where, error);
}

static reknit_status received(rk_collective *collective, rk_error *error) {
    (void)error;
    advance(collective, &collective->ring_pass.received, 1);
    return REKNIT_OK;
}

const rk_algorithm rk_ring_pass = {start, next_send, sent, next_receive, place, received};
