#include "client/result.h"

#include <stdlib.h>
#include <string.h>

#include "base/gathered.h"
#include "base/text.h"
#include "client/world.h"

static reknit_status malformed(const rk_destination *to, rk_error *error) {
    return RK_FAIL(error, REKNIT_SYSTEM, "the sidecar's result of %s is malformed",
                   rk_signature_describe(&to->signature).text);
}

static bool lies_in(rk_mapping mapping, rk_span span) {
    return span.offset <= mapping.size && span.length <= mapping.size - span.offset;
}

static uint64_t bytes_of(const rk_signature *signature) {
    return signature->count * rk_type_size(signature->type);
}

static reknit_status deliver_array(const reknit_world *world, rk_span result,
                                   const rk_destination *to, rk_error *error) {
    size_t length = bytes_of(&to->signature);
    if (result.length < length) {
        return malformed(to, error);
    }
    const uint8_t *bytes = world->journal.bytes + result.offset;
    if (to->view) {
        *to->view = bytes;
    } else if (length > 0) {
        memcpy(to->recv, bytes, length);
    }
    return REKNIT_OK;
}

/* The result holds the contributors' blocks alone. */
static reknit_status deliver_blocks(const reknit_world *world, const rk_reply *reply,
                                    const rk_destination *to, rk_error *error) {
    uint32_t blocks = rk_slot_set_count(&reply->ranks);
    size_t heading = rk_gathered_blocks_offset(blocks);
    size_t length = bytes_of(&to->signature);
    if (reply->result.length < heading + blocks * length) {
        return malformed(to, error);
    }
    const uint8_t *block = world->journal.bytes + reply->result.offset + heading;
    if (to->view) {
        *to->view = block;
        return REKNIT_OK;
    }
    for (uint32_t rank = 0; length > 0 && rank < (uint32_t)world->size; rank++) {
        uint8_t *place = (uint8_t *)to->recv + rank * length;
        if (rk_slot_set_has(&reply->ranks, rank)) {
            memcpy(place, block, length);
            block += length;
        } else {
            memset(place, 0, length);
        }
    }
    return REKNIT_OK;
}

static reknit_status deliver_rows(const reknit_world *world, const rk_reply *reply,
                                  const rk_destination *to, rk_error *error) {
    rk_span result = reply->result;
    size_t heading = rk_gathered_blocks_offset(rk_slot_set_count(&reply->ranks));
    if (result.length < heading) {
        return malformed(to, error);
    }
    const uint8_t *bytes = world->journal.bytes + result.offset;
    uint64_t total = 0;
    size_t block = 0;
    for (uint32_t rank = 0; rank < (uint32_t)world->size; rank++) {
        uint64_t length = 0;
        if (rk_slot_set_has(&reply->ranks, rank)) {
            memcpy(&length, bytes + block++ * sizeof length, sizeof length);
        }
        if (length > result.length - heading - total) {
            return malformed(to, error);
        }
        to->gathered_rows[rank] = length / bytes_of(&to->signature);
        total += length;
    }
    *to->gathered = malloc(RK_MAX(total, 1));
    if (!*to->gathered) {
        return RK_FAIL(error, REKNIT_NO_MEMORY, "cannot allocate %s for an allgather's result",
                       rk_text_bytes(total).text);
    }
    memcpy(*to->gathered, bytes + heading, total);
    return REKNIT_OK;
}

static const void *part_at(const reknit_world *world, rk_span span) {
    return span.length > 0 ? world->journal.bytes + span.offset : NULL;
}

static void deliver_state(const reknit_world *world, const rk_reply *reply, reknit_state *state) {
    state->step = reply->step;
    state->shared = part_at(world, reply->result);
    state->shared_size = reply->result.length;
    state->local = part_at(world, reply->local);
    state->local_size = reply->local.length;
}

reknit_status rk_result_deliver(const reknit_world *world, const rk_reply *reply,
                                const rk_destination *to, rk_error *error) {
    if (!lies_in(world->journal, reply->result) || !lies_in(world->journal, reply->local)) {
        return malformed(to, error);
    }
    switch (to->signature.kind) {
    case RK_CALL_ALLREDUCE:
    case RK_CALL_BROADCAST:
        return deliver_array(world, reply->result, to, error);
    case RK_CALL_ALLGATHER:
        return deliver_blocks(world, reply, to, error);
    case RK_CALL_ALLGATHERV:
        return deliver_rows(world, reply, to, error);
    case RK_CALL_LOAD:
        deliver_state(world, reply, to->state);
        return REKNIT_OK;
    default:
        return REKNIT_OK;
    }
}
