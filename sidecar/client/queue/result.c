#include "client/queue/result.h"

#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "base/gathered.h"
#include "base/memory.h"
#include "base/text.h"

static reknit_status malformed(const rk_destination *to, rk_error *error) {
    return RK_FAIL(error, REKNIT_SYSTEM, "the sidecar's result of %s is malformed",
                   rk_signature_describe(&to->signature).text);
}

static bool lies_in(rk_mapping mapping, rk_span span) {
    return span.offset <= mapping.size && span.length <= mapping.size - span.offset;
}

/* The pieces of a result, in order. If it has rows, there is one for each rank. */
typedef struct {
    rk_span *spans; /* in the journal; an offset of ABSENT stands for zeros */
    size_t count;
} block_list;

#define ABSENT UINT64_MAX

/* Cuts `length` bytes off the front of `rest`. */
static bool cut(rk_span *rest, uint64_t length, rk_span *front) {
    if (length > rest->length) {
        return false;
    }
    *front = (rk_span){rest->offset, length};
    *rest = (rk_span){rest->offset + length, rest->length - length};
    return true;
}

static uint64_t length_at(const rk_result_source *source, rk_span lengths, size_t index) {
    uint64_t length = 0;
    memcpy(&length, source->journal.bytes + lengths.offset + index * sizeof length, sizeof length);
    return length;
}

/* Divides one slot's block among its processes. */
static bool list_processes(const rk_result_source *source, rk_span block, const rk_destination *to,
                           rk_span *spans) {
    size_t processes = source->processes;
    bool has_rows = rk_call_has_rows(to->signature.kind);
    if (has_rows && processes == 1) {
        *spans = block;
        return true;
    }
    rk_span lengths;
    bool whole = cut(&block, has_rows ? processes * sizeof(uint64_t) : 0, &lengths);
    for (size_t i = 0; whole && i < processes; i++) {
        whole = cut(&block,
                    has_rows ? length_at(source, lengths, i) : rk_signature_bytes(&to->signature),
                    &spans[i]);
    }
    return whole;
}

/* The world's allgather, whose result holds the contributors' blocks alone. */
static bool list_gathered(const rk_result_source *source, const rk_reply *reply,
                          const rk_destination *to, block_list *blocks) {
    bool has_rows = rk_call_has_rows(to->signature.kind);
    size_t processes = source->processes;
    blocks->count = source->ranks;
    blocks->spans = rk_allocate(blocks->count, sizeof *blocks->spans);
    rk_span rest = reply->result;
    rk_span lengths;
    bool whole = cut(&rest, rk_gathered_blocks_offset(rk_slot_set_count(&reply->ranks)), &lengths);
    size_t seen = 0;
    for (size_t rank = 0; whole && rank < blocks->count; rank++) {
        if (!rk_slot_set_has(&reply->ranks, (uint32_t)(rank / processes))) {
            blocks->spans[rank] =
                (rk_span){ABSENT, has_rows ? 0 : rk_signature_bytes(&to->signature)};
        } else if (rank % processes == 0) {
            uint64_t length = has_rows ? length_at(source, lengths, seen++)
                                       : processes * rk_signature_bytes(&to->signature);
            rk_span block;
            whole = cut(&rest, length, &block) &&
                    list_processes(source, block, to, &blocks->spans[rank]);
        }
    }
    return whole;
}

/* The result of a call that ran as messages is a table. */
static bool list_messages(const rk_result_source *source, rk_span table, block_list *blocks) {
    blocks->count = table.length / sizeof *blocks->spans;
    blocks->spans = rk_allocate(blocks->count, sizeof *blocks->spans);
    memcpy(blocks->spans, source->journal.bytes + table.offset,
           blocks->count * sizeof *blocks->spans);
    for (size_t i = 0; i < blocks->count; i++) {
        if (!lies_in(source->journal, blocks->spans[i])) {
            return false;
        }
    }
    return true;
}

static uint64_t total_length(block_list blocks) {
    uint64_t total = 0;
    for (size_t i = 0; i < blocks.count; i++) {
        total += blocks.spans[i].length;
    }
    return total;
}

static void concatenate(const rk_result_source *source, block_list blocks, uint8_t *place) {
    for (size_t i = 0; i < blocks.count; i++) {
        rk_span span = blocks.spans[i];
        if (span.offset == ABSENT) {
            memset(place, 0, span.length);
        } else {
            rk_copy(place, source->journal.bytes + span.offset, span.length);
        }
        place += span.length;
    }
}

static reknit_status deliver_rows(const rk_result_source *source, block_list blocks,
                                  const rk_destination *to, rk_error *error) {
    if (blocks.count != to->among->size) {
        return malformed(to, error);
    }
    for (size_t rank = 0; rank < blocks.count; rank++) {
        to->gathered_rows[rank] = blocks.spans[rank].length / rk_signature_bytes(&to->signature);
    }
    uint64_t total = total_length(blocks);
    *to->gathered = malloc(RK_MAX(total, 1));
    if (!*to->gathered) {
        return RK_FAIL(error, REKNIT_NO_MEMORY, "cannot allocate %s for the result of %s",
                       rk_text_bytes(total).text, rk_signature_describe(&to->signature).text);
    }
    concatenate(source, blocks, *to->gathered);
    return REKNIT_OK;
}

static reknit_status deliver_blocks(const rk_result_source *source, block_list blocks,
                                    const rk_destination *to, rk_error *error) {
    if (to->gathered) {
        return deliver_rows(source, blocks, to, error);
    }
    if (total_length(blocks) != to->length) {
        return malformed(to, error);
    }
    if (to->length > 0) {
        concatenate(source, blocks, to->recv);
    }
    return REKNIT_OK;
}

/* For results that lie in one piece: an allreduce's, a broadcast's, and an allgather's view. */
static reknit_status deliver_array(const rk_result_source *source, const rk_reply *reply,
                                   const rk_destination *to, size_t copied, rk_error *error) {
    size_t heading = 0;
    size_t length = to->length;
    if (to->signature.kind == RK_CALL_ALLGATHER) {
        uint32_t slots = rk_slot_set_count(&reply->ranks);
        heading = rk_gathered_blocks_offset(slots);
        length = rk_signature_bytes(&to->signature) * slots * source->processes;
    }
    if (reply->result.length < heading + length) {
        return malformed(to, error);
    }
    const uint8_t *bytes = source->journal.bytes + reply->result.offset + heading;
    if (to->view) {
        *to->view = bytes;
    } else if (length > 0) {
        rk_copy((uint8_t *)to->recv + copied, bytes + copied, length - copied);
    }
    return REKNIT_OK;
}

static const void *part_at(const rk_result_source *source, rk_span span) {
    return span.length > 0 ? source->journal.bytes + span.offset : NULL;
}

static void deliver_state(const rk_result_source *source, const rk_reply *reply,
                          reknit_state *state) {
    state->step = reply->step;
    state->shared = part_at(source, reply->result);
    state->shared_size = reply->result.length;
    state->local = part_at(source, reply->local);
    state->local_size = reply->local.length;
}

reknit_status rk_result_deliver(const rk_result_source *source, const rk_reply *reply,
                                const rk_destination *to, size_t copied, rk_error *error) {
    if (!lies_in(source->journal, reply->result) || !lies_in(source->journal, reply->local)) {
        return malformed(to, error);
    }
    if (to->state) {
        deliver_state(source, reply, to->state);
        *to->inherited = reply->inherited;
    }
    if (to->length == 0 && !to->gathered && !to->view) {
        return REKNIT_OK;
    }
    unsigned kind = to->signature.kind;
    bool messages = to->among->id || rk_call_is_addressed(kind);
    if (!messages && (to->view || kind == RK_CALL_ALLREDUCE || kind == RK_CALL_BROADCAST)) {
        return deliver_array(source, reply, to, copied, error);
    }
    block_list blocks = {0};
    bool whole = messages ? list_messages(source, reply->result, &blocks)
                          : list_gathered(source, reply, to, &blocks);
    reknit_status status = whole ? deliver_blocks(source, blocks, to, error) : malformed(to, error);
    free(blocks.spans);
    return status;
}
