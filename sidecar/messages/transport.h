/* Fetches messages from their senders' journals, and answers others' fetches from this one's.
 *
 * Nothing is sent before it is asked for, and every open fetch is repeated in a new epoch. So a
 * message needs no place in a recovery's plan, and never blocks a link. A fetch of a message that
 * is not there yet is pending at the sender, as when the sending rank is replaying. */
#pragma once

#include "journal/journal.h"
#include "net/data/mesh.h"
#include "shm/live_state.h"

/* Of votes, which are in no log. Their channel is their group, or 0 for the world. */
#define RK_VOTE_SEGMENT UINT64_MAX

/* Names a message. `segment` is as rk_journal_segment gives it, or RK_VOTE_SEGMENT. */
typedef struct {
    uint64_t segment;
    rk_stream_id stream;
    uint64_t number;
} rk_message_id;

typedef enum {
    RK_FETCH_NONE,
    RK_FETCH_OPEN,
    RK_FETCH_FILLED,
    RK_FETCH_EVICTED
} rk_fetch_state;

typedef struct {
    /* Set by the caller. `call` and `position` are for telling that it can never be filled. */
    rk_message_id message;
    rk_signature call;
    uint64_t position;
    uint64_t calls; /* the fetcher's in this segment, with this one; 0 outside a call */

    /* A fetch of lent state has these in place of `message` and `call`. Its `position` is that of
     * the call in which the lenders wait. */
    bool of_state;
    uint32_t seat;
    rk_state_range range;

    rk_fetch_state state;
    rk_range_outcome outcome; /* of a fetch of lent state */
    uint64_t id;
    rk_signature signature; /* of the call that sent it */
    bool is_nccl_marker;
    rk_span held;  /* the caller's to take, or to leave to rk_transport_cancel */
    rk_span bytes; /* within that */
} rk_fetch;

/* RESTART if it was evicted, and MISMATCH if another call sent it than the one that it is for. */
REKNIT_MUST_USE reknit_status rk_fetch_check(const rk_fetch *fetch, rk_error *error);

/* A fetch, as the message's sender sees it. */
typedef struct {
    rk_message_id message;
    rk_signature call;
    uint64_t position;
    uint64_t id;
    uint32_t seat;
    uint64_t calls;
} rk_pending_fetch;

/* Goes from a rank that waits to the one that it waits for, and so on. See engine/deadlock.c. */
typedef struct {
    rk_pending_fetch pending; /* of the last rank that it passed, but with the origin's id */
    uint32_t origin;          /* the rank at which it began */
    uint32_t hops;
} rk_probe;

/* A fetch of lent state, as the lender sees it. */
typedef struct {
    rk_state_range range;
    uint64_t position;
    uint64_t id;
    uint32_t seat;
} rk_state_request;

typedef struct rk_message_transport rk_message_transport;

rk_message_transport *rk_transport_create(rk_journal *journal, const rk_recovery *recovery,
                                          rk_mesh *mesh);

/* Call when the member has paused for an epoch, or has lost its seat. */
void rk_transport_enter_epoch(rk_message_transport *transport);

/* The fetch must stay where it is while it is open. */
void rk_transport_fetch(rk_message_transport *transport, rk_fetch *fetch);

/* In any state. It leaves RK_FETCH_NONE. */
void rk_transport_cancel(rk_message_transport *transport, rk_fetch *fetch);

/* Answers those who have asked this member for the vote that it has asked a peer for with `own`,
 * and sets *given to their number. */
REKNIT_MUST_USE reknit_status rk_transport_give_vote(rk_message_transport *transport,
                                                     const rk_fetch *own, const void *vote,
                                                     size_t size, uint32_t *given, rk_error *error);

/* Call when messages were logged, or the segment has changed. */
void rk_transport_retry_pending(rk_message_transport *transport);

/* Only while the member is RK_LIVE. Does what can be done without waiting. */
REKNIT_MUST_USE reknit_status rk_transport_drive(rk_message_transport *transport, bool *moved,
                                                 rk_error *error);

/* The fetches that wait for a message of this member's. */
const rk_pending_fetch *rk_transport_pending_fetches(const rk_message_transport *transport,
                                                     size_t *count);

/* Sends the probe to the rank that is to send its message. A new epoch drops it. */
void rk_transport_probe(rk_message_transport *transport, const rk_probe *probe);

/* Takes a probe that has come, and whose message has still not been sent. */
bool rk_transport_take_probe(rk_message_transport *transport, rk_probe *probe);

/* The oldest fetch of lent state that has come, or NULL. It stays until it is dropped, or the epoch
 * ends. Each gets one answer, which takes the span over. */
const rk_state_request *rk_transport_next_state_request(const rk_message_transport *transport);
void rk_transport_drop_state_request(rk_message_transport *transport);
void rk_transport_answer_state(rk_message_transport *transport, const rk_state_request *request,
                               rk_range_outcome outcome, rk_span bytes);

/* Of the answers that wait for their links. */
uint64_t rk_transport_unsent_bytes(const rk_message_transport *transport);
