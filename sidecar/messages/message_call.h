/* Runs one trainer's calls that go as messages: the addressed ones, and those of a group.
 *
 * They run alike live and on replay. A call logs what it sends, unless that is logged already, and
 * fetches what it is to receive. */
#pragma once

#include "collectives/kernels.h"
#include "messages/transport.h"
#include "trainer/nccl_command.h"

typedef struct {
    rk_journal *journal;
    const rk_recovery *recovery;
    rk_message_transport *transport;
    rk_kernels kernels;
    bool verify;         /* that a message sent again is the same */
    int64_t patience_ms; /* of a sender that is far ahead of its receivers */
    uint64_t unfetched_was;
    int64_t unfetched_at;
    bool lost_patience;
    uint32_t members[RK_MAX_RANKS]; /* these two are scratch */
    uint64_t lengths[RK_MAX_RANKS];
} rk_message_context;

/* {0}, with `context` set, is that of a new session. */
typedef struct {
    rk_message_context *context;
    /* The calls before it have sent their first round, but for the world's and those deferred: a
     * call by NCCL, and the collectives of its group that lie behind it. */
    uint64_t sent_calls;
    uint64_t deferred[RK_QUEUE_SLOTS]; /* the group of each, or 0 */
    uint32_t deferred_count;
    uint64_t head; /* while any is deferred, the call that has been the next since `head_at` */
    int64_t head_at;
    bool has_run_live; /* so it is past all that it has to replay */
    rk_message_count received_in_setup;
    rk_message_count received; /* since the last checkpoint */

    /* The call at the head of the queue. */
    bool fetching;
    uint32_t round;
    rk_fetch *fetches; /* by member */
    size_t fetch_capacity;
    uint32_t fetch_count;
    uint32_t checked; /* the fetches before it are closed */
    int64_t fetching_since;
} rk_message_call;

/* In these, a failure is INVALID for a queue that holds nonsense, and RESTART if only a rollback
 * can help. They may run only while the member is RK_LIVE. */

/* Sends the first round of every published call that is not the world's, so that a call which
 * waits does not keep back what later ones send. Sets *moved if it did anything. */
REKNIT_MUST_USE reknit_status rk_message_call_send_ahead(rk_message_call *message_call,
                                                         rk_session *session, bool *moved,
                                                         rk_error *error);

/* Advances session->request, which has passed its barrier if it is the world's. Once it is
 * complete, sets *done, and *result to a table that the session pins. */
REKNIT_MUST_USE reknit_status rk_message_call_advance(rk_message_call *message_call,
                                                      rk_session *session, rk_span *result,
                                                      bool *done, rk_error *error);

/* The session's next call has sent nothing so far, so NCCL may still carry it. */
bool rk_message_call_is_unsent(const rk_message_call *message_call, const rk_session *session);

/* Whether a rank that is to send `length` bytes is too far ahead of its receivers. */
bool rk_message_call_must_throttle(rk_message_context *context, uint64_t segment, uint32_t rank,
                                   uint64_t length);

/* A sender has stopped waiting for its receivers, and what they have yet to fetch piles up. */
bool rk_message_call_has_outrun(const rk_message_context *context);

static inline bool rk_message_call_defers(const rk_message_call *message_call, uint64_t call) {
    return message_call->deferred[call % RK_QUEUE_SLOTS] != 0;
}

/* A call behind the session's next one may yet send its first round ahead. */
static inline bool rk_message_call_defers_later_calls(const rk_message_call *message_call,
                                                      const rk_session *session) {
    return message_call->deferred_count >
           (rk_message_call_defers(message_call, session->completed) ? 1U : 0U);
}

/* The first open fetch, or NULL. */
const rk_fetch *rk_message_call_awaited(const rk_message_call *message_call);

/* Leaves that of a new session. */
void rk_message_call_reset(rk_message_call *message_call);
