/* Checks a call's arguments and options, and works out its signature and sizes. */
#pragma once

#include "client/queue/destination.h"

typedef struct {
    const void *bytes;
    size_t length;
} rk_input;

typedef struct {
    /* From the arguments. Only a checkpoint's input comes with its length. */
    rk_destination destination;
    rk_input input;
    rk_input local;
    int root;                   /* or the peer */
    size_t rows;                /* an ALLGATHERV's or a GATHERV's */
    bool uneven;                /* the input's blocks are as `block_rows` says */
    const size_t *block_rows;   /* for each rank; a row is the signature's count of elements */
    const void *return_address; /* into the user's code */

    /* From rk_call_prepare. */
    uint64_t *lengths; /* as in rk_request; NULL, or to be freed */
    reknit_ticket *ticket;
    bool blocking;
    const char *site;
    void *stream;
    bool is_last_boundary;
    bool is_final_state;
    bool takes_any_size;
    uint64_t shared_digest;
} rk_call;

/* Applies the options, and works out the signature and the sizes of the input and the result. */
REKNIT_MUST_USE reknit_status rk_call_prepare(reknit_world *world, rk_call *call,
                                              const reknit_options *options);

static inline reknit_status rk_call_refuse(const rk_signature *signature, const char *why,
                                           rk_error *error) {
    return RK_FAIL(error, REKNIT_INVALID, "%s: %s", rk_signature_describe(signature).text, why);
}

static inline bool rk_call_can_be_chunked(const rk_destination *to) {
    unsigned kind = to->signature.kind;
    return (kind == RK_CALL_ALLREDUCE || kind == RK_CALL_BROADCAST) && !to->among->id && !to->view;
}
