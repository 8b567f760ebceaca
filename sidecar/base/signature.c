#include "base/signature.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"

#define MAX_CALL_BYTES (UINT64_C(1) << 46)

static const struct {
    const char *name;
    size_t size;
} types[] = {
    [REKNIT_BOOL] = {"bool", 1},         [REKNIT_INT8] = {"int8", 1},
    [REKNIT_UINT8] = {"uint8", 1},       [REKNIT_INT16] = {"int16", 2},
    [REKNIT_UINT16] = {"uint16", 2},     [REKNIT_INT32] = {"int32", 4},
    [REKNIT_UINT32] = {"uint32", 4},     [REKNIT_INT64] = {"int64", 8},
    [REKNIT_UINT64] = {"uint64", 8},     [REKNIT_FLOAT16] = {"float16", 2},
    [REKNIT_BFLOAT16] = {"bfloat16", 2}, [REKNIT_FLOAT32] = {"float32", 4},
    [REKNIT_FLOAT64] = {"float64", 8},
};

static const char *const ops[] = {
    [REKNIT_SUM] = "sum", [REKNIT_AVG] = "avg", [REKNIT_PROD] = "prod", [REKNIT_MIN] = "min",
    [REKNIT_MAX] = "max", [REKNIT_AND] = "and", [REKNIT_OR] = "or",     [REKNIT_XOR] = "xor",
};

static const char *const kinds[RK_CALL_KINDS] = {
    [RK_CALL_ALLREDUCE] = "allreduce",
    [RK_CALL_BROADCAST] = "broadcast",
    [RK_CALL_ALLGATHER] = "allgather",
    [RK_CALL_ALLGATHERV] = "allgather",
    [RK_CALL_BARRIER] = "barrier",
    [RK_CALL_LOAD] = "load_checkpoint",
    [RK_CALL_CHECKPOINT] = "checkpoint",
    [RK_CALL_FINALIZE] = "finalize",
    [RK_CALL_SEND] = "send",
    [RK_CALL_RECV] = "recv",
    [RK_CALL_REDUCE] = "reduce",
    [RK_CALL_REDUCE_SCATTER] = "reduce_scatter",
    [RK_CALL_ALLTOALL] = "alltoall",
    [RK_CALL_ALLTOALLV] = "alltoall",
    [RK_CALL_GATHER] = "gather",
    [RK_CALL_GATHERV] = "gather",
    [RK_CALL_SCATTER] = "scatter",
};

size_t rk_type_size(unsigned type) {
    return type < RK_COUNT(types) ? types[type].size : 0;
}

/* FNV-1a, and not xxHash, so that `pip install` needs only a compiler. Never 0. */
static uint64_t hash_name(const char *name) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (; *name; name++) {
        hash = (hash ^ (uint8_t)*name) * UINT64_C(0x100000001b3);
    }
    return hash ? hash : 1;
}

/* Long names tend to differ near their ends, so the label keeps those. A part of the hash stands
 * for what it leaves out, so that names which differ there do not look alike. */
void rk_signature_set_name(rk_signature *signature, const char *name) {
    if (!name) {
        return;
    }
    signature->key = hash_name(name);
    if (!rk_text_copy(signature->key_label, sizeof signature->key_label, name)) {
        size_t kept = sizeof signature->key_label - sizeof "#123456...";
        signature->key_label[0] = '\0';
        rk_text_append(signature->key_label, sizeof signature->key_label, "#%06" PRIx64 "...%s",
                       (signature->key ^ signature->key >> 40) & 0xffffff,
                       name + strlen(name) - kept);
    }
}

static bool is_known(const rk_signature *signature) {
    return signature->kind < RK_CALL_KINDS && signature->type < RK_COUNT(types) &&
           signature->op < RK_COUNT(ops);
}

reknit_status rk_signature_check(const rk_signature *signature, uint32_t size, rk_error *error) {
    if (!is_known(signature)) {
        return RK_FAIL(error, REKNIT_INVALID, "unknown call, type or operator (%u, %u, %u)",
                       signature->kind, signature->type, signature->op);
    }
    if (signature->root >= size) {
        return RK_FAIL(error, REKNIT_INVALID, "%s %" PRIu32 " is not a rank from 0 to %" PRIu32,
                       rk_call_is_paired(signature->kind) ? "peer" : "root", signature->root,
                       size - 1);
    }
    if (signature->kind != RK_CALL_CHECKPOINT &&
        signature->count > MAX_CALL_BYTES / types[signature->type].size) {
        return RK_FAIL(error, REKNIT_INVALID, "%" PRIu64 " elements are more than a call's %s",
                       signature->count, rk_text_bytes(MAX_CALL_BYTES).text);
    }
    bool bitwise_floats = signature->op >= REKNIT_AND && signature->type >= REKNIT_FLOAT16;
    bool average_bools = signature->op == REKNIT_AVG && signature->type == REKNIT_BOOL;
    if (bitwise_floats || average_bools) {
        return RK_FAIL(error, REKNIT_INVALID, "the operator %s is not defined for %s",
                       ops[signature->op], types[signature->type].name);
    }
    return REKNIT_OK;
}

bool rk_signature_equal(const rk_signature *a, const rk_signature *b) {
    return a->kind == b->kind && a->type == b->type && a->op == b->op && a->root == b->root &&
           a->count == b->count && a->key == b->key;
}

reknit_status rk_signatures_compare(const rk_signature *a, uint32_t rank_a, const rk_signature *b,
                                    uint32_t rank_b, uint64_t position, rk_error *error) {
    if (rk_signature_equal(a, b)) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_MISMATCH,
                   "the ranks disagree about call %" PRIu64 ": rank %" PRIu32
                   " called %s, and rank %" PRIu32 " called %s",
                   position, rank_a, rk_signature_describe(a).text, rank_b,
                   rk_signature_describe(b).text);
}

/* What a kind calls the rank in `root`, or NULL if it has none. */
static const char *root_label(unsigned kind) {
    switch (kind) {
    case RK_CALL_SEND:
        return "to";
    case RK_CALL_RECV:
        return "source";
    case RK_CALL_BROADCAST:
    case RK_CALL_REDUCE:
    case RK_CALL_GATHER:
    case RK_CALL_GATHERV:
    case RK_CALL_SCATTER:
        return "root";
    default:
        return NULL;
    }
}

static void describe_arguments(const rk_signature *signature, char *text, size_t size) {
    unsigned kind = signature->kind;
    if (kind == RK_CALL_CHECKPOINT) {
        rk_text_append(text, size, "step=%" PRIu64 "%s", signature->count,
                       signature->op ? ", with a region that names its ranks" : "");
    }
    if (kind == RK_CALL_BARRIER || rk_call_ends_segment(kind)) {
        return;
    }
    rk_text_append(text, size, "%s[%s%" PRIu64 "]", types[signature->type].name,
                   rk_call_has_rows(kind) ? "*, " : "", signature->count);
    if (rk_call_reduces(kind)) {
        rk_text_append(text, size, ", op=%s", ops[signature->op]);
    }
    if (root_label(kind)) {
        rk_text_append(text, size, ", %s=%" PRIu32, root_label(kind), signature->root);
    }
}

rk_signature_text rk_signature_describe(const rk_signature *signature) {
    if (!is_known(signature)) {
        return (rk_signature_text){"an unknown call"};
    }
    char arguments[64] = "";
    describe_arguments(signature, arguments, sizeof arguments);
    rk_signature_text result = {""};
    rk_text_append(result.text, sizeof result.text, "%s(%s",
                   rk_signature_is_boundary(signature) ? "boundary" : kinds[signature->kind],
                   arguments);
    if (signature->key) {
        rk_text_append(result.text, sizeof result.text, "%sname=\"%.*s\"", arguments[0] ? ", " : "",
                       RK_KEY_LABEL_SIZE - 1, signature->key_label);
    }
    rk_text_append(result.text, sizeof result.text, ")");
    rk_text_mend(result.text);
    return result;
}

void rk_put_signature(rk_buffer *buffer, const rk_signature *signature) {
    rk_put_u8(buffer, signature->kind);
    rk_put_u8(buffer, signature->type);
    rk_put_u8(buffer, signature->op);
    rk_put_u32(buffer, signature->root);
    rk_put_u64(buffer, signature->count);
    rk_put_u64(buffer, signature->key);
    rk_put_bytes(buffer, signature->key_label, sizeof signature->key_label);
}

void rk_get_signature(rk_reader *reader, rk_signature *signature) {
    signature->kind = rk_get_u8(reader);
    signature->type = rk_get_u8(reader);
    signature->op = rk_get_u8(reader);
    signature->root = rk_get_u32(reader);
    signature->count = rk_get_u64(reader);
    signature->key = rk_get_u64(reader);
    rk_get_bytes(reader, signature->key_label, sizeof signature->key_label);
}
