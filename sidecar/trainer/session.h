/* The sidecar's end of the queue. A session lasts from one trainer process's init to its end. */
#pragma once

#include "journal/journal.h"
#include "shm/channel.h"
#include "shm/live_state.h"

/* Journal memory that a reply points to, until the trainer has consumed that call. */
typedef struct {
    uint64_t call;
    rk_span span;
} rk_pin;

typedef struct {
    uint64_t serial; /* unique in this sidecar */
    uint32_t local;
    uint32_t rank;
    uint32_t world_size;
    const rk_cursor *cursor; /* its place in the job's history */
    bool elastic;
    int input_fd;
    /* A pair of sockets. A trainer could make a shared eventfd block, and then fill it. */
    int wake_fd;
    int trainer_wake_fd;
    int state_fd; /* another pair; see shm/live_state.h */
    int trainer_state_fd;
    bool exporting; /* its answer to an export is awaited */
    bool exports_to_borrower;
    uint32_t export_length;
    bool missed_setup_result; /* which only a checkpoint makes up for */
    uint8_t *input;
    rk_queue *queue; /* at the start of `input` */
    uint64_t size;
    uint64_t granted;
    uint64_t completed; /* the trainer could overwrite the queue's own count */
    uint64_t published; /* as last seen */

    /* The next call, copied out so that it cannot change after it was checked. */
    bool has_request;
    rk_request request;
    bool ran_live;
    uint64_t ran_live_until; /* for calls that one vote has completed together */
    bool past_barrier;       /* of an addressed call of the world's */
    rk_reply reply;
    uint64_t partial_bytes; /* bytes of its result, in this attempt */
    uint64_t attempts;
    uint64_t nccl_commands; /* issued so far */

    rk_pin *pins;
    size_t pin_count;
    size_t pin_capacity;

    uint64_t positions[RK_QUEUE_SLOTS]; /* of the results served, or RK_NO_POSITION */
    uint64_t oldest_view;
    uint64_t segment_start; /* the first call after the last load or checkpoint */
    uint64_t replay_end;    /* the rank made the calls before this one in an earlier session */
    uint64_t next_unkeyed;  /* where the search for an unnamed set-up call begins */
    bool catching_up;       /* it has restarted, and its replay is not over */
    int64_t started_at_ms;
} rk_session;

REKNIT_MUST_USE reknit_status rk_session_create(rk_journal *journal, const rk_recovery *recovery,
                                                uint32_t local, rk_session **session,
                                                rk_error *error);
void rk_session_destroy(rk_session *session, rk_journal *journal);

/* Backs the first `bytes` of the input file. */
REKNIT_MUST_USE reknit_status rk_session_grow(rk_session *session, rk_journal *journal,
                                              uint64_t bytes, rk_error *error);

/* Takes back the memory beyond the first `bytes`. */
void rk_session_shrink(rk_session *session, rk_journal *journal, uint64_t bytes);

/* Whether the span lies in the part of the input file that is backed. An empty one is reset. */
bool rk_session_has_granted(const rk_session *session, rk_span *span);

/* Neither blocks. A trainer that leaves its messages unread loses them, and harms only itself. */
void rk_session_send_state(const rk_session *session, const rk_state_message *message);
bool rk_session_receive_state(const rk_session *session, rk_state_message *message);

/* Reads how many calls are published, and unpins the results that were consumed. */
void rk_session_poll(rk_session *session, rk_journal *journal);

/* A word that only the sidecar may write has been overwritten. */
bool rk_session_is_corrupt(const rk_session *session);

/* Fills session->request if a call was published. This and rk_session_read fail with INVALID if the
 * queue holds nonsense. */
REKNIT_MUST_USE reknit_status rk_session_fetch(rk_session *session, rk_error *error);

static inline bool rk_session_has_published(const rk_session *session, uint64_t call) {
    return call < RK_MIN(session->published, session->completed + RK_QUEUE_SLOTS);
}

/* How many calls of the present segment the rank has made, once it has made this one. */
static inline uint64_t rk_session_calls_with(const rk_session *session, uint64_t call) {
    return call + 1 - session->segment_start;
}

/* Whether this call, which is the next or a later one, repeats one that the job has had. */
static inline bool rk_session_replays(const rk_session *session, const rk_recovery *recovery,
                                      uint64_t call) {
    return call < session->replay_end || rk_recovery_replaying(recovery, session->local);
}

/* Copies out a call that is published and not yet answered. */
REKNIT_MUST_USE reknit_status rk_session_read(const rk_session *session, uint64_t call,
                                              rk_request *request, rk_error *error);

/* The input file, if the request's input will not change and so may be sent without a copy, and
 * else -1. */
static inline int rk_session_stable_input_fd(const rk_session *session) {
    return session->request.input_stays ? session->input_fd : -1;
}

/* Takes the reference to the span over, until the trainer has consumed the next reply. */
void rk_session_pin(rk_session *session, rk_span span);

/* Shows the trainer, if it asked, the final start of the result that its call is making. */
void rk_session_show_partial_result(rk_session *session, rk_span settled);

/* The call has been abandoned, so what was shown counts for nothing. */
void rk_session_withdraw_partial_result(rk_session *session);

/* Sends session->reply. `position` is that of the result, if one is read from the journal. */
void rk_session_answer(rk_session *session, uint64_t position);

/* The oldest result that the trainer may still be reading, or RK_NO_POSITION. */
uint64_t rk_session_oldest_in_use(const rk_session *session);

/* The trainer has taken every answer. */
bool rk_session_all_consumed(const rk_session *session);

void rk_session_end(rk_session *session, reknit_status status, const char *reason);

/* Asks to be woken for a call that it has not seen. False if one is there already. */
bool rk_session_arm_wakeup(rk_session *session);
void rk_session_disarm_wakeup(rk_session *session);
