/* Fetches messages from their senders' journals, and answers others' orders from this one's.
 *
 * Nothing is sent before it is ordered, and every order is repeated in a new epoch. So a message
 * needs no place in a recovery's plan, and never blocks a link. An order for one that is not there
 * yet waits at the sender, as when its rank is replaying. */
#pragma once

#include "journal/journal.h"
#include "net/data/mesh.h"

#define RK_EPHEMERAL_SEGMENT UINT64_MAX

/* Names a message. `stretch` is as rk_journal_segment gives it, or that of posters. */
typedef struct {
    uint64_t segment;
    rk_stream_id line;
    uint64_t number;
} rk_message_id;

typedef enum {
    RK_FETCH_NONE,
    RK_FETCH_OPEN,
    RK_FETCH_FILLED,
    RK_FETCH_EVICTED
} rk_fetch_state;

typedef struct {
    /* Set by the caller. The last two are for telling that it can never be filled. */
    rk_message_id message;
    rk_signature call;
    uint64_t position;

    rk_fetch_state state;
    uint64_t ticket;
    rk_signature signature; /* of the call that sent it */
    bool is_receipt;
    rk_span held;  /* the caller's to take, or to leave to rk_transport_cancel */
    rk_span bytes; /* within that */
} rk_fetch;

/* RESTART if it was evicted, and MISMATCH if another call sent it than the one that it is for. */
REKNIT_MUST_USE reknit_status rk_fetch_check(const rk_fetch *order, rk_error *error);

/* A letter that is not logged. Any rank may order it, for as long as it is shown. */
typedef struct rk_ephemeral_message {
    uint64_t channel;
    uint32_t from;
    rk_message message;
    struct rk_ephemeral_message *next;
} rk_ephemeral_message;

/* An order, at the sender. */
typedef struct {
    rk_message_id message;
    rk_signature call;
    uint64_t position;
    uint64_t ticket;
    uint32_t seat;
} rk_pending_fetch;

/* Goes from a rank that waits to the one that it waits for, and so on. See impasse.c. */
typedef struct {
    rk_pending_fetch want; /* of the last rank that it passed, but with the origin's ticket */
    uint32_t origin;       /* the rank at which it began */
    uint32_t hops;
} rk_probe;

typedef struct rk_message_transport rk_message_transport;

rk_message_transport *rk_transport_create(rk_journal *journal, rk_mesh *mesh);

/* Call when the ledger has paused for an epoch, or has lost its seat. */
void rk_transport_enter(rk_message_transport *transport);

/* The order must stay where it is while it is open. */
void rk_transport_fetch(rk_message_transport *transport, rk_fetch *order);

/* In any state. It leaves RK_FETCH_NONE. */
void rk_transport_cancel(rk_message_transport *transport, rk_fetch *order);

/* The poster must stay where it is until it is taken down. */
void rk_transport_publish(rk_message_transport *transport, rk_ephemeral_message *ephemeral);
void rk_transport_unpublish(rk_message_transport *transport, const rk_ephemeral_message *ephemeral);

/* Letters were added, or the stretch has changed. */
void rk_transport_review(rk_message_transport *transport);

/* Only while the ledger is LIVE. Does what can be done without waiting. */
REKNIT_MUST_USE reknit_status rk_transport_drive(rk_message_transport *transport, bool *moved,
                                                 rk_error *error);

/* The orders that wait here. */
const rk_pending_fetch *rk_transport_pending_fetches(const rk_message_transport *transport,
                                                     size_t *count);

/* Sends the probe to the rank that is to send its message. A new epoch drops it. */
void rk_transport_probe(rk_message_transport *transport, const rk_probe *probe);

/* Takes a probe that has come, and whose message has still not been sent. */
bool rk_transport_take_probe(rk_message_transport *transport, rk_probe *probe);
