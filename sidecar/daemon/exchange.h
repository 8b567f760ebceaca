/* Runs one trainer's calls that go as messages: the addressed ones, and those of a group.
 *
 * They run alike live and on replay. A call logs what it sends, unless that is logged already, and
 * orders what it is to receive. */
#pragma once

#include "collectives/kernels.h"
#include "daemon/life.h"
#include "daemon/post.h"

typedef struct {
    rk_journal *journal;
    rk_post *post;
    rk_kernels kernels;
    bool verify;         /* that a message sent again is the same */
    int64_t patience_ms; /* of a sender that is far ahead of its receivers */
    uint64_t unfetched_was;
    int64_t unfetched_at;
    bool lost_patience;
    uint32_t members[RK_MAX_RANKS]; /* these two are scratch */
    uint64_t lengths[RK_MAX_RANKS];
} rk_exchange_desk;

/* {0}, with `desk` set, is that of a new life. */
typedef struct {
    rk_exchange_desk *desk;
    uint64_t sent_calls; /* the calls before it, but for the world's, have sent their first round */
    rk_tally received_in_setup;
    rk_tally received; /* since the last checkpoint */

    /* The call at the head of the queue. */
    bool ordered;
    uint32_t round;
    rk_order *orders; /* by member */
    size_t order_capacity;
    uint32_t order_count;
    uint32_t checked; /* the orders before it are closed */
    int64_t ordered_at;
} rk_exchange;

/* In these, a failure is INVALID for a queue that holds nonsense, and RESTART if only a rollback
 * can help. They may run only while the ledger is LIVE. */

/* Sends the first round of every published call that is not the world's, so that a call which
 * waits does not keep back what later ones send. Sets *moved if it did anything. */
REKNIT_MUST_USE reknit_status rk_exchange_send_ahead(rk_exchange *exchange, rk_life *life,
                                                     bool *moved, rk_error *error);

/* Advances life->request, which has passed its barrier if it is the world's. Once it is complete,
 * sets *done, and *result to a table that the life holds. */
REKNIT_MUST_USE reknit_status rk_exchange_advance(rk_exchange *exchange, rk_life *life,
                                                  rk_span *result, bool *done, rk_error *error);

/* Whether a rank that is to send `length` bytes is too far ahead of its receivers. */
bool rk_exchange_must_hold_back(rk_exchange_desk *desk, uint64_t stretch, uint32_t rank,
                                uint64_t length);

/* A sender has stopped waiting for its receivers, and what they have yet to fetch piles up. */
bool rk_exchange_has_outrun(const rk_exchange_desk *desk);

/* The first open order, or NULL. */
const rk_order *rk_exchange_awaited(const rk_exchange *exchange);

/* Leaves that of a new life. */
void rk_exchange_reset(rk_exchange *exchange);
