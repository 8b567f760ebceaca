/* One member's part in a round of voting, which gives every member of a communicator the OR of all
 * their votes.
 *
 * A round goes in steps. In each, a member gives what it knows to some members after it, round the
 * ring, and hears from as many before it. The world takes log2(size) steps, with one peer in each,
 * at twice the last one's distance. A group takes one step with all, so that each member can tell
 * who keeps it waiting.
 *
 * Votes are fetched as messages are, but never logged, so a replay never sees a stale NCCL id. */
#pragma once

#include "messages/transport.h"
#include "protocol/nccl_vote.h"

/* A communicator's members: the world's are its sidecars, and a group's are its ranks. */
typedef struct {
    uint64_t group;  /* 0 for the world */
    uint32_t *ranks; /* in the world; of a sidecar, its first */
    uint32_t size;
    uint32_t own;
} rk_voters;

typedef struct {
    rk_message_transport *transport;
    const rk_journal *journal;
    rk_voters voters;
    rk_fetch *fetches; /* by peer, the nearest first */
    uint32_t peers;

    uint64_t subject; /* names a group's call, as its members may leave one without a count */
    uint64_t counted; /* rounds on that subject, in this epoch */
    bool is_open;
    bool has_cast;
    uint32_t heard; /* the peers of the steps that are over */
    uint32_t told;
    rk_nccl_vote all; /* so far */
} rk_vote_round;

/* Takes a copy of the ranks. */
rk_vote_round rk_vote_round_create(rk_message_transport *transport, const rk_journal *journal,
                                   rk_voters voters);
void rk_vote_round_destroy(rk_vote_round *round);

/* Asks for the peers' votes on this call, which is best done long before they are cast. `position`
 * is that of the world's next call. */
void rk_vote_round_open(rk_vote_round *round, const rk_signature *signature, uint64_t position);

void rk_vote_round_cast(rk_vote_round *round, const rk_nccl_vote *vote);

/* Once the vote is cast. It closes the round when `all` is whole, and sets *moved if it did
 * anything. MISMATCH if a vote is about another call. */
REKNIT_MUST_USE reknit_status rk_vote_round_drive(rk_vote_round *round, bool *moved,
                                                  rk_error *error);

/* Leaves the round, if it is open. */
void rk_vote_round_close(rk_vote_round *round);

/* The fetch from the nearest member before this one whose vote has yet to come, or NULL. */
const rk_fetch *rk_vote_round_missing(const rk_vote_round *round, uint32_t *member);

/* Such as "0,2,4", or "world". */
rk_slot_set_text rk_voters_describe(const rk_voters *voters);
