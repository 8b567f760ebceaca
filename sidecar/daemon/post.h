/* Fetches messages from their senders' journals, and answers others' orders from this one's.
 *
 * Nothing is sent before it is ordered, and every order is repeated in a new epoch. So a message
 * needs no place in a recovery's plan, and never blocks a link. An order for one that is not there
 * yet waits at the sender, as when its rank is replaying. */
#pragma once

#include "journal/journal.h"
#include "net/mesh.h"

#define RK_POSTER_STRETCH UINT64_MAX

/* Names a message. `stretch` is as rk_journal_stretch gives it, or that of posters. */
typedef struct {
    uint64_t stretch;
    rk_line_id line;
    uint64_t number;
} rk_message_id;

typedef enum {
    RK_ORDER_NONE,
    RK_ORDER_OPEN,
    RK_ORDER_FILLED,
    RK_ORDER_EVICTED
} rk_order_state;

typedef struct {
    /* Set by the caller. The last two are for telling that it can never be filled. */
    rk_message_id message;
    rk_signature call;
    uint64_t position;

    rk_order_state state;
    uint64_t ticket;
    rk_signature signature; /* of the call that sent it */
    bool is_receipt;
    rk_span held;  /* the caller's to take, or to leave to rk_post_cancel */
    rk_span bytes; /* within that */
} rk_order;

/* RESTART if it was evicted, and MISMATCH if another call sent it than the one that it is for. */
REKNIT_MUST_USE reknit_status rk_order_check(const rk_order *order, rk_error *error);

/* A letter that is not logged. Any rank may order it, for as long as it is shown. */
typedef struct rk_poster {
    uint64_t channel;
    uint32_t from;
    rk_letter letter;
    struct rk_poster *next;
} rk_poster;

/* An order, at the sender. */
typedef struct {
    rk_message_id message;
    rk_signature call;
    uint64_t position;
    uint64_t ticket;
    uint32_t seat;
} rk_want;

/* Goes from a rank that waits to the one that it waits for, and so on. See impasse.c. */
typedef struct {
    rk_want want;    /* of the last rank that it passed, but with the origin's ticket */
    uint32_t origin; /* the rank at which it began */
    uint32_t hops;
} rk_probe;

typedef struct rk_post rk_post;

rk_post *rk_post_create(rk_journal *journal, rk_mesh *mesh);

/* Call when the ledger has paused for an epoch, or has lost its seat. */
void rk_post_enter(rk_post *post);

/* The order must stay where it is while it is open. */
void rk_post_order(rk_post *post, rk_order *order);

/* In any state. It leaves RK_ORDER_NONE. */
void rk_post_cancel(rk_post *post, rk_order *order);

/* The poster must stay where it is until it is taken down. */
void rk_post_show(rk_post *post, rk_poster *poster);
void rk_post_take_down(rk_post *post, const rk_poster *poster);

/* Letters were added, or the stretch has changed. */
void rk_post_review(rk_post *post);

/* Only while the ledger is LIVE. Does what can be done without waiting. */
REKNIT_MUST_USE reknit_status rk_post_drive(rk_post *post, bool *moved, rk_error *error);

/* The orders that wait here. */
const rk_want *rk_post_wants(const rk_post *post, size_t *count);

/* Sends the probe to the rank that is to send its message. A new epoch drops it. */
void rk_post_probe(rk_post *post, const rk_probe *probe);

/* Takes a probe that has come, and whose message has still not been sent. */
bool rk_post_take_probe(rk_post *post, rk_probe *probe);
