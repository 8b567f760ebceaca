/* The data thread: the protocol's ledger, wired to the journal, data links and the trainer.
 *
 * engine.c has the loop and follows the roster; serve.c answers the trainer's calls; desk.c answers
 * the socket; verdict.c judges a trainer's end, and farewell.c the pod's; and status.c describes it
 * all. */
#pragma once

#include <poll.h>

#include "daemon/herald.h"
#include "daemon/life.h"
#include "daemon/live_call.h"
#include "daemon/mailbox.h"
#include "daemon/pause.h"
#include "daemon/scribe.h"

enum {
    RK_MAX_VISITORS = 16
};

/* A connection to the socket. */
typedef struct {
    int fd;       /* -1 if there is none */
    bool waiting; /* for the answer to `note` */
    rk_note note;
} rk_visitor;

/* How the last trainer to call init has fared. */
typedef enum {
    RK_TRAINER_ABSENT, /* none has called it since reknit-exec last asked */
    RK_TRAINER_JOINED,
    RK_TRAINER_REFUSED,
    RK_TRAINER_STARVED,   /* it was refused memory, for the reason in `refusal` */
    RK_TRAINER_SENT_BACK, /* it was told to start again */
    RK_TRAINER_FINALIZED,
} rk_trainer_fate;

typedef struct {
    rk_notice notice; /* the most pressing that came by the socket */
    bool let_go;      /* it has been answered */
} rk_farewell;

typedef struct {
    const char *pod;
    const rk_settings *settings;
    uint64_t mark; /* that the leader leaves in checkpoint-dir */
    rk_mailbox *mailbox;
    rk_herald *herald;
    rk_mesh *mesh;
    rk_view view;
    rk_ledger ledger;
    rk_journal journal;
    rk_transfers catch_up;
    rk_live_call call;
    rk_pause pause;
    rk_scribe *scribe;
    rk_farewell farewell;
    bool told_of_divergence;

    int listener;
    rk_visitor visitors[RK_MAX_VISITORS];
    size_t next_to_drop;
    rk_visitor *trainer; /* the visitor that has called init, or NULL */
    rk_life *life;       /* from when init is answered */
    rk_life *caller;     /* whose input the call in flight reads; it may outlive its trainer */

    rk_trainer_fate fate;
    rk_error refusal;
    bool unfit;      /* it failed as an understudy, which is not the job's failure */
    uint32_t deaths; /* with the journal's end at `died_at` */
    uint64_t died_at;

    int64_t checkpoint_due_at;
    int64_t call_began_at;
} rk_engine;

/* The fields up to `mesh` are set by the caller. */
REKNIT_MUST_USE reknit_status rk_engine_open(rk_engine *engine, uint64_t incarnation,
                                             rk_error *error);

/* The thread's function; `listener` is set by now. */
void *rk_engine_run(void *argument);

/* Ends the job with this reason or, in the wings, this member's part in it. */
void rk_engine_fail(rk_engine *engine, reknit_status status, const rk_error *error);

/* The lowest contributor writes a checkpoint's common part, and decides when. */
static inline bool rk_engine_is_chief(const rk_engine *engine) {
    return (int)engine->call.slots[0] == engine->ledger.slot;
}

/* Lets go of the input of a call that is no longer in flight. */
void rk_engine_release_caller(rk_engine *engine);

/* Answers or starts the trainer's next call. Returns whether it did anything. */
bool rk_serve(rk_engine *engine);

/* Tells the journal which results the trainer still needs. */
void rk_serve_pin_results(rk_engine *engine);

/* Closes the trainer's connection. Unless it is OK, the status is what its calls now return. */
void rk_desk_dismiss_trainer(rk_engine *engine, reknit_status status, const char *reason);

/* The listener, and then each visitor. */
void rk_desk_descriptors(const rk_engine *engine, struct pollfd *fds);

/* Shortens a poll's timeout to when an answer falls due. */
int64_t rk_desk_timeout(const rk_engine *engine, int64_t timeout_ms);

/* Takes what has arrived on those, and answers what can be answered by now. */
void rk_desk_attend(rk_engine *engine, const struct pollfd *fds);

/* The trainer's connection has closed. */
void rk_verdict_note_death(rk_engine *engine);

/* This worker cannot take part, and the job goes on without it. */
void rk_verdict_refuse(rk_engine *engine, const rk_error *why);

/* These turn a request into its reply. They return false to be asked again later. */
bool rk_verdict_on_join(rk_engine *engine, rk_note *note);
bool rk_verdict_on_exit(rk_engine *engine, rk_note *note);

/* A notice has arrived; it is then answered when rk_farewell_answer returns true. */
void rk_farewell_begin(rk_engine *engine, const rk_note *note);
bool rk_farewell_answer(rk_engine *engine);

/* The pod has a notice with a deadline. */
bool rk_farewell_is_due(const rk_engine *engine);

/* The job would lose nothing more by the pod's ending now than later. */
bool rk_farewell_may_go(rk_engine *engine);

/* A trainer has called init. If the pod was let go, only its container can have ended. */
void rk_farewell_note_return(rk_engine *engine);

/* Appends JSON. */
void rk_status_describe(const rk_engine *engine, rk_buffer *text);
