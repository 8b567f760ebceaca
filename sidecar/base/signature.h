/* What the ranks must agree on for one call. */
#pragma once

#include "base/buffer.h"

typedef enum {
    RK_CALL_ALLREDUCE,
    RK_CALL_BROADCAST,
    RK_CALL_ALLGATHER,
    RK_CALL_ALLGATHERV, /* lengths differ by rank; `count` is the elements in one row */
    RK_CALL_BARRIER,
    RK_CALL_LOAD,       /* load_checkpoint, the last set-up call */
    RK_CALL_CHECKPOINT, /* `count` is the step */
    RK_CALL_FINALIZE,
    /* The addressed calls, whose data goes from given ranks to given ranks, so that the ranks get
     * different results. New kinds go last, and in the table of disk/format.c too. */
    RK_CALL_SEND, /* `root` is the other end, in this and the next */
    RK_CALL_RECV,
    RK_CALL_REDUCE,
    RK_CALL_REDUCE_SCATTER, /* `count` is that of all the blocks together */
    RK_CALL_ALLTOALL,       /* `count` is that of one block, in this, GATHER and SCATTER */
    RK_CALL_ALLTOALLV,      /* as ALLGATHERV, in this and GATHERV */
    RK_CALL_GATHER,
    RK_CALL_GATHERV,
    RK_CALL_SCATTER,
    RK_CALL_KINDS
} rk_call_kind;

enum {
    RK_MAX_WORKERS = 1024,
    RK_MAX_PROCESSES = 64,
    RK_MAX_RANKS = 8192,
    RK_KEY_LABEL_SIZE = 40,
    RK_SIGNATURE_WIRE_SIZE = 63
};

/* Fields that a kind does not use are zero. The widths are fixed, as it lies in shared memory. */
typedef struct {
    uint8_t kind;
    uint8_t type;
    uint8_t op;
    uint32_t root;
    uint64_t count;
    uint64_t key;                      /* a hash of the call's name; 0 if it has none */
    char key_label[RK_KEY_LABEL_SIZE]; /* how the name starts, for messages */
} rk_signature;

typedef struct {
    char text[160];
} rk_signature_text;

static inline bool rk_call_is_addressed(unsigned kind) {
    return kind >= RK_CALL_SEND;
}

static inline bool rk_call_is_paired(unsigned kind) {
    return kind == RK_CALL_SEND || kind == RK_CALL_RECV;
}

static inline bool rk_call_has_rows(unsigned kind) {
    return kind == RK_CALL_ALLGATHERV || kind == RK_CALL_ALLTOALLV || kind == RK_CALL_GATHERV;
}

static inline bool rk_call_reduces(unsigned kind) {
    return kind == RK_CALL_ALLREDUCE || kind == RK_CALL_REDUCE || kind == RK_CALL_REDUCE_SCATTER;
}

/* A segment is the set-up, or the time from one load or checkpoint to the next. All earlier calls
 * complete before one of these starts. */
static inline bool rk_call_ends_segment(unsigned kind) {
    return kind == RK_CALL_LOAD || kind == RK_CALL_CHECKPOINT || kind == RK_CALL_FINALIZE;
}

/* A boundary is a checkpoint that leaves lent state out. Its `type` tells it from a full one. Its
 * `op` is 1 if some region is on only some ranks, as all must then refrain from copying it. */
#define RK_BOUNDARY_TYPE REKNIT_UINT8

static inline bool rk_signature_is_boundary(const rk_signature *signature) {
    return signature->kind == RK_CALL_CHECKPOINT && signature->type == RK_BOUNDARY_TYPE;
}

/* 0 for a value that is no reknit_type. */
size_t rk_type_size(unsigned type);

/* Those of `count` elements. It cannot overflow once the signature is checked. */
static inline uint64_t rk_signature_bytes(const rk_signature *signature) {
    return signature->count * rk_type_size(signature->type);
}

/* A NULL `name` leaves the call without a key. */
void rk_signature_set_name(rk_signature *signature, const char *name);

/* Refuses what no world of `size` ranks could run, such as xor of floats, or a count that
 * overflows. Safe on any bytes. */
REKNIT_MUST_USE reknit_status rk_signature_check(const rk_signature *signature, uint32_t size,
                                                 rk_error *error);

bool rk_signature_equal(const rk_signature *a, const rk_signature *b);

/* MISMATCH, naming both ranks and their calls, unless they are equal. */
REKNIT_MUST_USE reknit_status rk_signatures_compare(const rk_signature *a, uint32_t rank_a,
                                                    const rk_signature *b, uint32_t rank_b,
                                                    uint64_t position, rk_error *error);

/* Such as `allreduce(float32[650], op=sum, name="scale")`. Safe on any bytes. */
rk_signature_text rk_signature_describe(const rk_signature *signature);

void rk_put_signature(rk_buffer *buffer, const rk_signature *signature);
void rk_get_signature(rk_reader *reader, rk_signature *signature);
