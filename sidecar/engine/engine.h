/* The data thread: the protocol's ledger, wired to the journal, data links and the trainers.
 *
 *   engine.c    the loop, and following the roster
 *   serve.c     takes each call where it must go      answer.c    makes its reply
 *   desk.c      the socket                            impasse.c   messages that will not come
 *   verdict.c   a trainer's coming and going          farewell.c  the pod's going
 *   status.c    describes it all */
#pragma once

#include <poll.h>

#include "disk/checkpoint_writer.h"
#include "membership/mailbox.h"
#include "messages/local_rank.h"
#include "nccl/coordinator.h"
#include "telemetry/events.h"
#include "telemetry/pause_timer.h"
#include "telemetry/stats.h"
#include "world/world_call.h"

/* Each process has its own connection, and may have reknit-exec's about its predecessor. */
enum {
    RK_OTHER_CLIENTS = 14,
    RK_MAX_CLIENTS = RK_OTHER_CLIENTS + 2 * RK_MAX_PROCESSES
};

typedef struct {
    rk_notice notice; /* the most pressing that came by the socket */
    bool let_go;      /* it has been answered */
} rk_drain;

typedef struct {
    const char *pod;
    const rk_settings *settings;
    uint64_t mark; /* that the leader leaves in checkpoint-dir */
    rk_mailbox *mailbox;
    rk_events *events;
    rk_mesh *mesh;
    rk_view view;
    rk_recovery recovery;
    rk_journal journal;
    rk_transfers catch_up;
    rk_world_call call;
    rk_nccl_coordinator coordinator;
    rk_message_transport *transport;
    rk_message_context message_context;
    rk_pause_timer pause;
    rk_checkpoint_writer *checkpoint_writer;
    rk_drain drain;
    bool logged_divergence;

    int listener;
    rk_socket_client clients[RK_MAX_CLIENTS];
    size_t client_count;
    size_t next_to_drop;
    rk_local_rank trainers[RK_MAX_PROCESSES];
    rk_session *caller; /* whose input the call in flight reads; it may outlive its trainer */
    bool setup_failed;  /* it failed as an understudy, which is not the job's failure */

    int64_t checkpoint_due_at;
    int64_t call_began_us;
} rk_engine;

/* The fields up to `mesh` are set by the caller. */
REKNIT_MUST_USE reknit_status rk_engine_open(rk_engine *engine, uint64_t incarnation,
                                             rk_error *error);

/* The thread's function; `listener` is set by now. */
void *rk_engine_run(void *argument);

/* Ends the job with this reason or, in the wings, this member's part in it. RESTART
 * asks for a rollback instead. */
void rk_engine_fail(rk_engine *engine, reknit_status status, const rk_error *error);

/* The lowest contributor writes a checkpoint's common part, and decides when. */
static inline bool rk_engine_is_chief(const rk_engine *engine) {
    return (int)engine->call.slots[0] == engine->recovery.slot;
}

static inline bool rk_engine_is_in_call(const rk_engine *engine) {
    return engine->recovery.in_flight || engine->coordinator.phase != RK_COORDINATOR_IDLE;
}

/* Answers or starts the trainers' next calls. Returns whether it did anything. */
bool rk_dispatch(rk_engine *engine);

/* Looks at the trainers' queues, and tells the journal what they still need. */
void rk_dispatch_poll_queues(rk_engine *engine);

bool rk_dispatch_carries_messages(const rk_engine *engine);

/* For any route but RUN and WAIT. An addressed call has then passed its barrier, and any other is
 * answered. FINISHED if the job has ended without the call. */
REKNIT_MUST_USE reknit_status rk_reply_from_journal(rk_engine *engine, rk_local_rank *trainer,
                                                    rk_route route, uint64_t position,
                                                    rk_error *error);
void rk_reply_to_message_call(const rk_engine *engine, rk_local_rank *trainer);

/* Says so when a successor has reached the journal's end. */
void rk_reply_log_replay_done(const rk_engine *engine, rk_session *session);

/* Fails the job over a message that can never be sent, and tells of one that is overdue. */
void rk_deadlock_check(rk_engine *engine);

/* Shortens a poll's timeout while a trainer waits for messages. */
int64_t rk_deadlock_timeout(const rk_engine *engine, int64_t timeout_ms);

/* Closes the trainer's connection. Unless it is OK, the status is what its calls now return. */
void rk_disconnect_trainer(rk_engine *engine, rk_local_rank *trainer, reknit_status status,
                           const char *reason);

/* The listener, and then each visitor. */
void rk_socket_server_descriptors(const rk_engine *engine, struct pollfd *fds);

/* Shortens a poll's timeout to when an answer falls due. */
int64_t rk_socket_server_timeout(const rk_engine *engine, int64_t timeout_ms);

/* Takes what has arrived on those, and answers what can be answered by now. */
void rk_socket_server_service(rk_engine *engine, const struct pollfd *fds);

/* The trainer's connection has closed. */
void rk_lifecycle_on_death(rk_engine *engine, rk_local_rank *trainer);

/* Tells that this worker cannot take part, and that the job goes on without it. */
void rk_lifecycle_log_refusal(const rk_error *why);

/* These turn a request into its reply. They return false to be asked again later. */
bool rk_lifecycle_on_join(rk_engine *engine, rk_local_rank *trainer, rk_packet *packet);
bool rk_lifecycle_on_exit(rk_engine *engine, rk_local_rank *trainer, rk_packet *packet);

/* A notice has arrived; it is then answered when rk_drain_answer returns true. */
void rk_drain_begin(rk_engine *engine, const rk_packet *packet);
bool rk_drain_answer(rk_engine *engine);

/* The pod has a notice with a deadline. */
bool rk_drain_is_due(const rk_engine *engine);

/* The job would lose nothing more by the pod's ending now than later. */
bool rk_drain_may_go(rk_engine *engine);

/* A trainer has called init. If the pod was let go, only its container can have ended. */
void rk_drain_on_trainer_join(rk_engine *engine);

/* What the leader is told of this worker's headway. */
rk_progress rk_status_progress(const rk_engine *engine);

/* Brings the board up to date. */
void rk_status_post(const rk_engine *engine);

/* The call in flight has completed. */
void rk_status_time_call(const rk_engine *engine);

/* Appends JSON. */
void rk_status_describe(const rk_engine *engine, rk_buffer *text);
