/* A worker's trainer processes: their sessions, how each is ended, and how the job is failed. */
#pragma once

#include "engine/socket_server.h"
#include "live/live_state.h"
#include "messages/progress.h"
#include "messages/relays.h"
#include "nccl/group_call.h"
#include "nccl/world_call.h"
#include "protocol/recovery/processes.h"
#include "protocol/recovery/restart.h"

/* One of the processes, across its restarts. */
typedef struct {
    uint32_t local;
    rk_socket_client *client; /* that has called init, or NULL */
    rk_session *session;      /* from when init is answered */
    rk_message_call message_call;
    rk_nccl_group_call group_call;
    rk_relays relays;

    uint32_t pid; /* of the last to call init, in its own container */
    int pidfd;    /* of the same, or -1 */
    rk_trainer_state state;
    rk_error refusal;  /* with RK_TRAINER_OUT_OF_MEMORY */
    int64_t kill_at;   /* when reknit-exec is to end its command, if that has not ended; or 0 */
    uint8_t exit_code; /* as it has reported itself, after finalize */
    bool script_ended; /* and its command goes on */
} rk_local_rank;

typedef struct {
    /* Set by the caller, before rk_local_ranks_init. */
    const char *pod;
    const rk_settings *settings;
    const rk_view *view;
    rk_recovery *recovery;
    rk_journal *journal;
    rk_nccl_world_call nccl;
    rk_message_context messages;
    rk_live_state *live;
    rk_events *events;

    rk_progress_query progress;
    rk_local_rank all[RK_MAX_PROCESSES];
    rk_restart_policy restarts;
    rk_session *caller; /* whose input the call in flight reads; it may outlive its trainer */
    bool setup_failed;  /* the worker failed as an understudy, which is not the job's failure */
    rk_slot_set told_awaited; /* as last put in the trainers' log */
    bool own_backend;         /* restart mode: Reknit cannot replay the trainers */
    bool replay_announced;
    bool restart_announced;
    bool shared_a_local_rank; /* two processes did, and the second was refused */
} rk_local_ranks;

void rk_local_ranks_init(rk_local_ranks *ranks);

/* The one that has called init on this connection, or NULL. */
rk_local_rank *rk_local_ranks_find(rk_local_ranks *ranks, const rk_socket_client *client);

/* Looks at the trainers' queues, and tells the journal which results they still need. */
void rk_local_ranks_poll_queues(rk_local_ranks *ranks);

/* Whether messages may be sent and fetched now. */
bool rk_local_ranks_carry_messages(const rk_local_ranks *ranks);

/* One of the world's calls is running, over TCP or by NCCL. */
static inline bool rk_local_ranks_are_in_call(const rk_local_ranks *ranks) {
    return ranks->recovery->in_flight || rk_nccl_world_call_is_open(&ranks->nccl);
}

/* A bit for each local rank that waits for Reknit, in init or in any call. */
uint64_t rk_local_ranks_waiting(const rk_local_ranks *ranks);

/* Closes the trainer's connection. Unless it is OK, the status is what its calls now return. */
void rk_local_ranks_disconnect(rk_local_ranks *ranks, rk_local_rank *trainer, reknit_status status,
                               const char *reason);

/* Those that wait in init stay. */
void rk_local_ranks_disconnect_all(rk_local_ranks *ranks, rk_trainer_state state,
                                   reknit_status status, const char *reason);

/* Lets go of the input of a call that is no longer in flight. */
void rk_local_ranks_release_caller(rk_local_ranks *ranks);

/* Ends the job with this reason or, for an understudy, this member's part in it. RESTART asks for a
 * rollback instead. */
void rk_local_ranks_fail(rk_local_ranks *ranks, reknit_status status, const rk_error *error);

/* The status to fail with, for a failure of a call in set-up. If the job's set-up has ended before,
 * ranks can disagree only because one has restarted, and all are to run their set-up again. */
REKNIT_MUST_USE reknit_status rk_local_ranks_fail_in_setup(const rk_local_ranks *ranks,
                                                           reknit_status status,
                                                           const rk_error *error);

/* Logs that this worker cannot take part, and that the job goes on without it. */
void rk_log_worker_refused(const rk_error *why);
