#include "collectives/routes.h"

/* Up to this much in all, a member takes every input whole, which saves a round. */
enum {
    SMALL_TOTAL_BYTES = 256 * 1024
};

uint32_t rk_routes_rounds(const rk_routing *routing) {
    unsigned kind = routing->signature.kind;
    bool large = routing->size > 2 &&
                 rk_signature_bytes(&routing->signature) > SMALL_TOTAL_BYTES / routing->size;
    return large && (kind == RK_CALL_ALLREDUCE || kind == RK_CALL_REDUCE) ? 2 : 1;
}

static rk_sending only_if(bool condition, rk_sending sending) {
    return condition ? sending : RK_SENDS_NOTHING;
}

static rk_sending data_between(const rk_routing *routing, uint32_t round, uint32_t from,
                               uint32_t to) {
    uint32_t root = routing->signature.root;
    if (round + 1 < rk_routes_rounds(routing)) {
        return RK_SENDS_BLOCK;
    }
    switch (routing->signature.kind) {
    case RK_CALL_SEND:
    case RK_CALL_RECV: {
        bool sends = routing->signature.kind == RK_CALL_SEND;
        return only_if((sends ? from : to) == routing->own && (sends ? to : from) == root,
                       RK_SENDS_WHOLE);
    }
    case RK_CALL_BROADCAST:
        return only_if(from == root, RK_SENDS_WHOLE);
    case RK_CALL_SCATTER:
        return only_if(from == root, RK_SENDS_BLOCK);
    case RK_CALL_REDUCE:
    case RK_CALL_GATHER:
    case RK_CALL_GATHERV:
        return only_if(to == root, RK_SENDS_WHOLE);
    case RK_CALL_REDUCE_SCATTER:
    case RK_CALL_ALLTOALL:
    case RK_CALL_ALLTOALLV:
        return RK_SENDS_BLOCK;
    default:
        return RK_SENDS_WHOLE;
    }
}

rk_sending rk_routes_between(const rk_routing *routing, uint32_t round, uint32_t from,
                             uint32_t to) {
    rk_sending sending = data_between(routing, round, from, to);
    bool checks = routing->in_group && round == 0 && !rk_call_is_paired(routing->signature.kind) &&
                  to == (from + 1) % routing->size;
    return sending == RK_SENDS_NOTHING && checks ? RK_SENDS_TOKEN : sending;
}

static bool has_lengths(const rk_routing *routing) {
    return routing->signature.kind == RK_CALL_REDUCE_SCATTER ||
           routing->signature.kind == RK_CALL_ALLTOALLV;
}

uint64_t rk_routes_block_length(const rk_routing *routing, uint32_t member) {
    const rk_signature *signature = &routing->signature;
    if (has_lengths(routing)) {
        return routing->lengths[member];
    }
    if (!rk_call_reduces(signature->kind)) {
        return rk_signature_bytes(&routing->signature);
    }
    uint64_t count = signature->count / routing->size + (member < signature->count % routing->size);
    return count * rk_type_size(signature->type);
}

static bool is_whole_rows(const rk_routing *routing, uint64_t length) {
    uint64_t row = rk_call_has_rows(routing->signature.kind)
                       ? rk_signature_bytes(&routing->signature)
                       : rk_type_size(routing->signature.type);
    return row == 0 ? length == 0 : length % row == 0;
}

static bool blocks_fill_input(const rk_routing *routing) {
    uint64_t left = routing->input_length;
    for (uint32_t member = 0; member < routing->size; member++) {
        uint64_t length = rk_routes_block_length(routing, member);
        if (length > left || !is_whole_rows(routing, length)) {
            return false;
        }
        left -= length;
    }
    return left == 0;
}

bool rk_routes_input_fits(const rk_routing *routing) {
    unsigned kind = routing->signature.kind;
    uint64_t length = routing->input_length;
    bool is_root = routing->own == routing->signature.root;
    switch (kind) {
    case RK_CALL_RECV:
    case RK_CALL_BARRIER:
        return length == 0;
    case RK_CALL_BROADCAST:
        return !is_root || length == rk_signature_bytes(&routing->signature);
    case RK_CALL_SCATTER:
        return !is_root || blocks_fill_input(routing);
    case RK_CALL_REDUCE_SCATTER:
        return length == rk_signature_bytes(&routing->signature) && blocks_fill_input(routing);
    case RK_CALL_ALLTOALL:
    case RK_CALL_ALLTOALLV:
        return blocks_fill_input(routing);
    default:
        return rk_call_has_rows(kind) ? is_whole_rows(routing, length)
                                      : length == rk_signature_bytes(&routing->signature);
    }
}

bool rk_routes_message_fits(const rk_routing *routing, uint32_t round, uint32_t from,
                            uint64_t length) {
    if (rk_call_has_rows(routing->signature.kind)) {
        return is_whole_rows(routing, length);
    }
    if (round > 0) {
        return length == rk_routes_block_length(routing, from);
    }
    bool is_block = rk_routes_between(routing, round, from, routing->own) == RK_SENDS_BLOCK;
    return length == (is_block ? rk_routes_block_length(routing, routing->own)
                               : rk_signature_bytes(&routing->signature));
}
