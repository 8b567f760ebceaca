/* One member's part in the votes of a group: each round is an allgather of votes, which it ORs.
 *
 * Votes are not logged, so a replay never sees a stale NCCL id. A member asks for the others' votes
 * before it publishes its own, and links keep their order. So whoever has every vote of a round has
 * also sent its own to all, and may unpublish it. */
#pragma once

#include "messages/transport.h"

typedef struct {
    rk_message_transport *transport;
    rk_journal *journal;
    uint64_t group;    /* 0 for all the ranks */
    uint32_t *members; /* their ranks in the world */
    uint32_t size;
    uint32_t own;

    uint64_t subject; /* names the call that the votes are about */
    uint64_t round;   /* of those on it, in this epoch */
    rk_ephemeral_message vote;
    rk_fetch *fetches; /* by member */
} rk_group_vote;

/* The fields up to `own` are set by the caller. This takes a copy of `members`. */
void rk_group_vote_open(rk_group_vote *group_vote);
void rk_group_vote_close(rk_group_vote *group_vote);

REKNIT_MUST_USE reknit_status rk_group_vote_cast(rk_group_vote *group_vote,
                                                 const rk_signature *signature, const void *vote,
                                                 size_t size, rk_error *error);

/* Sets *counted, and ORs the votes into `all`, once every one has come. MISMATCH if one is about
 * another call. */
REKNIT_MUST_USE reknit_status rk_group_vote_count(rk_group_vote *group_vote, void *all,
                                                  bool *counted, rk_error *error);

/* Leaves the round, if there is one. */
void rk_group_vote_cancel(rk_group_vote *group_vote);

/* The nearest member before this one, round the ring, whose vote has yet to come; or `own`. */
uint32_t rk_group_vote_missing(const rk_group_vote *group_vote);

/* Such as "0,2,4", or "world". */
rk_slot_set_text rk_group_vote_describe(const rk_group_vote *group_vote);
