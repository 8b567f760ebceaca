/* How lent state passes between a trainer and its sidecar: as messages on a socket of their own
 * (SOCK_SEQPACKET), which point into the shared files.
 *
 * A trainer that has loaded a boundary first sends BORROW for each chunk that it needs, and each is
 * answered. Once it has caught up, the sidecar sends EXPORT for each chunk that another trainer or
 * an image needs, and a thread of the library answers. The two phases never overlap. */
#pragma once

#include "shm/queue.h"

enum {
    RK_STATE_CHUNK_BYTES = 4 << 20, /* the most that moves at once, of state or of a large call */
    RK_BORROW_LANES = 4,            /* chunks on their way to one trainer */
    RK_ANY_HOLDER = UINT16_MAX,
};

typedef enum {
    RK_RANGE_CURRENT,        /* of the region with this `key` and `size`, as it is now */
    RK_RANGE_PREVIOUS,       /* the same, as it was at the boundary */
    RK_RANGE_RESULT,         /* of the call whose position is `key` */
    RK_RANGE_IMAGE,          /* of all regions, laid out as one image */
    RK_RANGE_BOUNDARY_IMAGE, /* the same, but only while REKNIT_CHANGES_NONE holds */
    /* Of the image from inside a step. The answer's `checksum` has a bit for each local rank whose
     * previous bytes it has left zero. Those give just these bytes as STEP_PREVIOUS. */
    RK_RANGE_STEP_IMAGE,
    RK_RANGE_STEP_PREVIOUS,
    /* No bytes: MISSING unless the trainer can give a BOUNDARY_IMAGE, or else a STEP_IMAGE. The
     * answer has that image's `size`, and the `offset` of its frozen bytes. The former also needs
     * the `checksum`s of the worker's processes to add up to 0. */
    RK_RANGE_UNCHANGED,
    RK_RANGE_REPEATABLE,
    RK_RANGE_FROZEN_HASH, /* no bytes: the answer's `checksum` is that of the frozen regions */
    RK_RANGE_KINDS
} rk_range_kind;

typedef struct {
    uint8_t kind;
    uint8_t compare; /* not 0: send the bytes only if their checksum is not `checksum` */
    uint16_t holder; /* the local rank that has it, in any worker; or RK_ANY_HOLDER */
    uint32_t length;
    uint64_t key;
    uint64_t size;
    uint64_t offset;
    uint64_t checksum;
} rk_state_range;

typedef enum {
    RK_RANGE_SENT,
    RK_RANGE_EQUAL,
    RK_RANGE_MISSING, /* the lender has the state, but nothing by that key and size */
    RK_RANGE_LATER,
    RK_RANGE_BLOCKED, /* later too, but the lender waits for a message, perhaps the borrower's */
    RK_RANGE_NO_STATE,
    RK_RANGE_OUTCOMES
} rk_range_outcome;

typedef enum {
    /* The answer's span lies in the journal, and stays until the lane's next BORROW or RELEASE. */
    RK_STATE_BORROW,
    /* Frees every lane, and has no answer. */
    RK_STATE_RELEASE,
    /* The trainer needs no more. Its outcome is MISSING if it had to do without previous bytes. */
    RK_STATE_CAUGHT_UP,
    /* The answer's span lies in the input file, and stays until the next EXPORT. */
    RK_STATE_EXPORT,
} rk_state_message_kind;

typedef struct {
    uint16_t kind;
    uint16_t lane;
    uint32_t outcome;
    /* In BORROW, if not 0: only the rank before this number is asked. The outcome is NO_STATE if it
     * cannot lend, or, if it is the last that could, the job rolls back. */
    uint32_t lender;
    uint32_t is_last_lender;
    uint64_t call; /* in EXPORT: the call of the queue that the trainer must be waiting in */
    rk_state_range range;
    rk_span span;
} rk_state_message;

/* The most that the chunks of one process's large calls may hold at once, in a sidecar that can
 * fill `budget` bytes. */
static inline uint64_t rk_call_window(uint64_t budget, uint32_t processes) {
    return RK_MAX(RK_MIN(budget / 8, 256U << 20) / processes, 2U * RK_STATE_CHUNK_BYTES);
}

/* What a worker needs for calls, lending and borrowing, beside anything that it keeps. With
 * less it only goes more slowly, so a small budget still leaves room to keep small things. */
static inline uint64_t rk_working_memory(uint64_t budget, uint32_t processes, uint64_t lent) {
    uint64_t chunk = RK_MIN(lent, RK_STATE_CHUNK_BYTES);
    uint64_t window = RK_MIN(lent, rk_call_window(budget, processes));
    uint64_t wanted = processes * (window + (RK_BORROW_LANES + 1) * chunk) + 6 * chunk;
    return RK_MIN(wanted, budget - budget / 32);
}

/* That, and the previous bytes. Each worker keeps all of those, divided among its processes. A lone
 * worker's each keep all, as no other worker could stand in for one that has crashed. */
static inline uint64_t rk_memory_with_previous(uint64_t budget, const rk_lent_sizes *sizes,
                                               uint32_t workers, uint32_t processes) {
    return rk_working_memory(budget, processes, sizes->image + sizes->partial) +
           sizes->previous * (workers > 1 ? 1 : processes);
}
