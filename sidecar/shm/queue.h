/* The memory that a trainer shares with its sidecar.
 *
 * Each trainer process gets a fresh input file: this queue, then the arena for its inputs from
 * RK_INPUT_START on. Results lie in the journal file, which the trainer maps read-only. Offsets
 * count from the start of their file. The sidecar serves calls in order, one at a time, and trusts
 * nothing that it reads here.
 *
 * To sleep, a side sets its `asleep` word, makes a sequentially consistent fence, looks at the
 * other's counter once more, and polls its wake-up socket. To wake it, the other side stores its
 * counter, makes the same fence, and writes to that socket if the word is set. It is read and
 * written as an eventfd is.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/lent_digests.h"
#include "shm/nccl_control.h"

enum {
    RK_QUEUE_SLOTS = 256,
    RK_INPUT_START = 192 * 1024,
    RK_INPUT_UNIT = 64 * 1024, /* in which the file grows: whole pages on every processor */
    RK_SITE_SIZE = 96,
    RK_SPAN_ALIGNMENT = 64,
    RK_SPIN_US = 200, /* yield for this long before sleeping: it saves small calls a wake-up */
};

typedef struct {
    uint64_t offset; /* a multiple of the element size */
    uint64_t length;
} rk_span;

/* In bytes, of the regions that a trainer lends. */
typedef struct {
    uint64_t image;   /* those that every rank has, and an index */
    uint64_t partial; /* those that only some have */
    uint64_t frozen;
    uint64_t previous;
    uint64_t may_differ; /* not 0: between ranks, so the chief alone writes them */
} rk_lent_sizes;

/* Of the earlier job that left a checkpoint in checkpoint-dir; {0} for this job's own. */
typedef struct {
    uint32_t workers;
    uint32_t finished; /* not 0: it ran to its end */
} rk_inherited;

/* Where a trainer gets what the checkpoint that it has loaded leaves out. */
typedef enum {
    RK_FROM_NOWHERE, /* it needs nothing */
    RK_FROM_TRAINERS,
    RK_FROM_IMAGE,
} rk_state_source;

typedef struct {
    rk_signature signature;
    rk_span input; /* a checkpoint's shared part; empty for a broadcast's other ranks, unless the
                      job is elastic */
    rk_span local; /* a checkpoint's local part; empty for none */
    /* For a call in a group: a number that no other group of the job has, which is not 0, and a
     * uint32_t for each member, its rank in the world. `root` then counts among the members. */
    uint64_t group;
    rk_span members;
    /* For REDUCE_SCATTER and ALLTOALLV: a uint64_t for each member, the bytes of the input that are
     * its block. Other ranks than a SCATTER's root have no input, nor has a RECV. */
    rk_span lengths;
    uint64_t shared_digest; /* not 0: ranks compare this, and not a hash of the shared part */
    rk_lent_digests lent_digests;
    rk_lent_sizes lent; /* a boundary has these */
    uint32_t blocking;  /* not 0: the trainer makes no other call before this one is complete */
    uint32_t view;   /* not 0: the trainer reads the result in place, until its next checkpoint */
    uint8_t by_nccl; /* an rk_nccl_mode */
    uint8_t
        input_stays; /* not 0: the input is a copy, which nothing writes even if the call fails */
    uint8_t wants_partial_result;
    uint8_t lent_result;        /* not 0: it has REKNIT_LENT_RESULT */
    uint8_t resident;           /* not 0: it has REKNIT_RESIDENT_RESULT, and no input here */
    uint8_t repeats_saved_step; /* not 0: as in rk_cursor */
    uint32_t last_boundary;     /* not 0: it has REKNIT_LAST_BOUNDARY or REKNIT_FINAL_STATE */
    uint32_t any_size;          /* not 0: it has REKNIT_ANY_SIZE */
    char site[RK_SITE_SIZE];    /* where the call was made, if the job is traced */
    uint64_t checksum;          /* see checksum.h */
} rk_request;

/* Addressed calls, and all calls in a group, run as messages between ranks. */
static inline bool rk_request_uses_messages(const rk_request *request) {
    return request->group != 0 || rk_call_is_addressed(request->signature.kind);
}

/* A call of the world's that cannot be staged. See nccl_control.h. */
static inline bool rk_request_has_no_span(const rk_request *request) {
    return request->by_nccl == RK_BY_NCCL && request->group == 0 &&
           rk_call_can_use_nccl(request->signature.kind) && request->signature.count > 0 &&
           request->input.length == 0 && request->local.length == 0;
}

/* Every rank takes part, so it has a position in the job's history. */
static inline bool rk_request_is_worlds(const rk_request *request) {
    return request->group == 0 && !rk_call_is_paired(request->signature.kind);
}

typedef struct {
    /* An allgather's is laid out as base/gathered.h says, with the contributors as its slots. A
     * load's is the shared part. The parts that a load returns stay valid until the next
     * checkpoint.
     *
     * With messages, it is a table of rk_span, and the result is those blocks one after another.
     * Kinds with rows have one for each member. Other ranks than the root of a REDUCE, GATHER or
     * GATHERV get an empty table. It is valid until the call counts as consumed. */
    rk_span result;
    rk_span local;           /* a load's local part */
    uint64_t step;           /* a load's step; 0 on a fresh start */
    rk_inherited inherited;  /* a load's */
    uint32_t checkpoint_due; /* the same on every rank, and on replay */
    uint32_t replaying;      /* the next call will be answered from the journal */
    uint64_t position;       /* of a result in the job's history; a load's is its end */
    uint64_t
        calls_to_replay;   /* a load's: the world's calls before the one that the others wait in */
    uint64_t spare;        /* a load's or a checkpoint's: the bytes that live state may take */
    uint32_t state_source; /* a load's: an rk_state_source */
    uint32_t dropped;      /* not 0: the result of this set-up call was not kept */
    rk_slot_set ranks;     /* the slots that contributed; those active at a checkpoint or load */
    uint64_t checksum;
} rk_reply;

/* The start of a large result, as far as it is final while its call still runs. A call that is
 * abandoned may end with another result, so a copy counts only if `attempt` is still the same when
 * the call is complete. The trainer clears `attempt` before it publishes the call. */
typedef struct {
    _Atomic uint64_t attempt; /* never repeated in a queue; 0 while there is nothing to see */
    _Atomic uint64_t offset;
    _Atomic uint64_t length;
} rk_partial_result;

typedef struct {
    rk_request request;
    rk_reply reply;
    rk_partial_result partial_result;
} rk_queue_slot;

typedef struct {
    /* Written by the trainer. Call n, counted from 0, uses slot n % RK_QUEUE_SLOTS. */
    alignas(64) _Atomic uint64_t published; /* calls whose request and input are whole */
    _Atomic uint64_t consumed;              /* calls whose results it has finished copying */
    _Atomic uint32_t trainer_asleep;

    /* Written by the sidecar. */
    alignas(64) _Atomic uint64_t completed; /* calls whose reply and result are whole */
    _Atomic uint32_t sidecar_asleep;
    _Atomic uint32_t ended;     /* a reknit_status. Once it is not OK, no further call completes */
    uint64_t budget;            /* the bytes that the sidecar can fill; it never changes */
    char reason[RK_ERROR_SIZE]; /* why; written before `ended` */

    alignas(64) rk_queue_slot slots[RK_QUEUE_SLOTS];

    rk_nccl_control nccl_control;
} rk_queue;

_Static_assert(sizeof(rk_queue) <= RK_INPUT_START, "the queue must end before the arena");
