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

/* The result is `skipped` bytes of heading, and then the `length` that the caller wants. */
static reknit_status deliver_array(const reknit_world *world, rk_span result, size_t skipped,
                                   size_t length, const rk_destination *to, rk_error *error) {
    if (result.length < skipped + length) {
        return malformed(to, error);
    }
    const uint8_t *bytes = world->journal.bytes + result.offset + skipped;
    if (to->view) {
        *to->view = bytes;
    } else if (length > 0) {
        memcpy(to->recv, bytes, length);
    }
    return REKNIT_OK;
}

static reknit_status deliver_rows(const reknit_world *world, rk_span result,
                                  const rk_destination *to, rk_error *error) {
    size_t heading = rk_gathered_blocks_offset((uint32_t)world->size);
    if (result.length < heading) {
        return malformed(to, error);
    }
    const uint8_t *bytes = world->journal.bytes + result.offset;
    uint64_t total = 0;
    for (size_t rank = 0; rank < (size_t)world->size; rank++) {
        uint64_t length;
        memcpy(&length, bytes + rank * sizeof length, sizeof length);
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
    uint32_t ranks = (uint32_t)world->size;
    switch (to->signature.kind) {
    case RK_CALL_ALLREDUCE:
    case RK_CALL_BROADCAST:
        return deliver_array(world, reply->result, 0, bytes_of(&to->signature), to, error);
    case RK_CALL_ALLGATHER:
        return deliver_array(world, reply->result, rk_gathered_blocks_offset(ranks),
                             ranks * bytes_of(&to->signature), to, error);
    case RK_CALL_ALLGATHERV:
        return deliver_rows(world, reply->result, to, error);
    case RK_CALL_LOAD:
        deliver_state(world, reply, to->state);
        return REKNIT_OK;
    default:
        return REKNIT_OK;
    }
}
