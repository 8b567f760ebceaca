/* The ranks of a collective in one process, on a network that buffers nothing: a piece moves only
 * while its sender offers it and its receiver awaits it. A seed orders the ranks' moves, and says
 * whether pieces that may be are sent without a copy, to be read as late as the receiver likes. */
#pragma once

#include "collectives/collective.h"

enum {
    MAX_UNREAD = 8
};

typedef struct {
    rk_collective *collective;
    const uint8_t *input;
    size_t input_length;
    uint8_t flags;

    uint8_t *result;
    size_t result_length;
    unsigned allocations;
    size_t pieces_sent;
    size_t bytes_sent;
    size_t longest_piece;
    bool left_the_ring; /* it sent to a rank other than the next */

    bool started;
    bool offering;
    rk_piece offer;
    bool offer_taken; /* the network has its bytes, but the sender has not been told */
    bool arriving;    /* a piece is in place, but the receiver has not been told */
    uint8_t arriving_flags;
    rk_piece unread[MAX_UNREAD]; /* oldest first */
    size_t unread_count;
} member;

typedef struct {
    uint32_t size;
    member *members;
    bool zero_copy;
} team;

team team_create(uint32_t size);
void team_destroy(team *ranks);

/* Runs the call to its end, and checks on the way what collective.h promises of every call. */
void team_run(team *ranks, rk_signature signature, uint64_t seed);

/* Runs until nothing can move, while `absent` never starts. Returns how many ranks are done. */
uint32_t team_run_without(team *ranks, rk_signature signature, uint32_t absent);

/* An rk_result_allocator whose context is a member. */
reknit_status member_allocate(void *context, size_t length, uint8_t **result, rk_error *error);
