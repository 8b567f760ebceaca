/* One rank's part in one collective, as pieces to send and receive. It does no I/O.
 *
 * Whatever the call and its size:
 * - The first piece goes to rank + 1 and needs nothing received, and the first awaited is from
 *   rank - 1. So wherever two neighbours disagree about the call, one of them sees it.
 * - No rank is done before it has heard, through others, from every rank. So `flags` ends as the
 *   OR of all ranks' flags, and no rank is ever two calls ahead of another.
 * - The input is only read, so an abandoned call can be run again.
 * - The bits of the result depend on the signature, the inputs and the size alone.
 *
 * Sending and receiving advance independently. The caller drives both, and neither needs the
 * network to buffer anything. */
#pragma once

#include "base/signature.h"

/* Provides the result's memory, aligned to 64 bytes. Called once for each collective. */
typedef reknit_status rk_result_allocator(void *context, size_t length, uint8_t **result,
                                          rk_error *error);

typedef struct {
    /* Has passed rk_signature_check. An allgather's result follows base/gathered.h. A load and a
     * finalize run as barriers. */
    rk_signature signature;
    uint32_t rank;
    uint32_t size;
    uint32_t inputs_per_rank; /* if more than one were summed into each, for avg */
    const uint8_t *input;
    size_t input_length; /* as the signature implies; 0 for a broadcast's other ranks */
    uint8_t flags;
    rk_result_allocator *allocate;
    void *context;
} rk_collective_call;

typedef struct {
    uint32_t peer;
    const uint8_t *bytes;
    size_t length;
    uint8_t flags;
    /* The bytes may be sent without a copy. In the input they are read by the peer before this rank
     * is done, and in the result they are not written again before that peer has read them. */
    bool zero_copy;
} rk_piece;

/* Runs one collective after another, and keeps its scratch memory between them. */
typedef struct rk_collective rk_collective;

rk_collective *rk_collective_create(void);
void rk_collective_destroy(rk_collective *collective);

/* Abandons any collective that was under way. */
REKNIT_MUST_USE reknit_status rk_collective_start(rk_collective *collective,
                                                  const rk_collective_call *call, rk_error *error);

/* False if nothing can be sent now. It gives the very same piece until rk_collective_sent. */
bool rk_collective_next_send(rk_collective *collective, rk_piece *piece);
void rk_collective_sent(rk_collective *collective);

/* False if no piece is awaited now. */
bool rk_collective_next_receive(const rk_collective *collective, uint32_t *peer);

/* Where the awaited piece goes, now that its length is known; the same until it is received.
 * INVALID if the length cannot be right. */
REKNIT_MUST_USE reknit_status rk_collective_place(rk_collective *collective, size_t length,
                                                  uint8_t **place, rk_error *error);
REKNIT_MUST_USE reknit_status rk_collective_received(rk_collective *collective, uint8_t flags,
                                                     rk_error *error);

/* How many bytes at the start of the result are final. It may say fewer, down to 0. */
size_t rk_collective_settled(const rk_collective *collective);

/* True once all is sent and the result is whole. */
bool rk_collective_done(const rk_collective *collective);
uint8_t rk_collective_flags(const rk_collective *collective);
