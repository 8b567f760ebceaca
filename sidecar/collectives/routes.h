/* Who sends what to whom in a call that runs as messages. It does no I/O.
 *
 * Most calls are one round, in which a member sends blocks of its input and then takes what is sent
 * to it, in the order of the members. A large allreduce or reduce is a reduce-scatter, and then a
 * second round that passes the reduced blocks on.
 *
 * In a group, each member also sends the next one a message, if only an empty one. So wherever two
 * neighbours disagree about the call, one of them sees it. */
#pragma once

#include "base/signature.h"

typedef struct {
    rk_signature signature;
    bool in_group;
    uint32_t size; /* members, which the rest count among */
    uint32_t own;
    uint64_t input_length;
    const uint64_t *lengths; /* of each member's block, for REDUCE_SCATTER and ALLTOALLV */
} rk_routing;

typedef enum {
    RK_SENDS_NOTHING,
    RK_SENDS_TOKEN,
    RK_SENDS_WHOLE, /* its input or, in the second round, its reduced block */
    RK_SENDS_BLOCK, /* the receiver's block of its input; the blocks lie in order */
} rk_sending;

uint32_t rk_routes_rounds(const rk_routing *routing);
rk_sending rk_routes_between(const rk_routing *routing, uint32_t round, uint32_t from, uint32_t to);
uint64_t rk_routes_block_length(const rk_routing *routing, uint32_t member);

/* Whether this member's input is as long as the call implies, and its blocks fill it. */
bool rk_routes_input_fits(const rk_routing *routing);

/* Whether a message of this length can be this member's, from any that sends it data. */
bool rk_routes_message_fits(const rk_routing *routing, uint32_t round, uint32_t from,
                            uint64_t length);
