/* The data thread: the protocol's ledger, wired to the journal, data links and the trainer.
 *
 * engine.c has the loop and follows the roster; serve.c answers the trainer's calls; desk.c answers
 * the socket; verdict.c judges a trainer's end; and status.c describes it all. */
#pragma once

#include <poll.h>

#include "daemon/herald.h"
#include "daemon/life.h"
#include "daemon/live_call.h"
#include "daemon/mailbox.h"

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
    RK_TRAINER_STARVED, /* it was refused memory, for the reason in `refusal` */
    RK_TRAINER_EVICTED,
    RK_TRAINER_FINALIZED,
} rk_trainer_fate;

typedef struct {
    bool active;
    int64_t paused_at;
    int64_t planned_at;
    int64_t synced_at;
} rk_pause;

typedef struct {
    const char *pod;
    rk_mailbox *mailbox;
    rk_herald *herald;
    rk_mesh *mesh;
    rk_view view;
    rk_ledger ledger;
    rk_journal journal;
    rk_transfers catch_up;
    rk_live_call call;
    rk_pause pause;

    int listener;
    rk_visitor visitors[RK_MAX_VISITORS];
    size_t next_to_drop;
    rk_visitor *trainer; /* the visitor that has called init, or NULL */
    rk_life *life;       /* from when init is answered */
    rk_life *caller;     /* whose input the call in flight reads; it may outlive its trainer */

    rk_trainer_fate fate;
    rk_error refusal;
    uint32_t deaths; /* with the journal's end at `died_at` */
    uint64_t died_at;

    int64_t checkpoint_due_at;
    int64_t call_began_at;
} rk_engine;

/* `mailbox`, `herald`, `mesh` and `pod` are set by the caller. */
REKNIT_MUST_USE reknit_status rk_engine_open(rk_engine *engine, uint64_t incarnation,
                                             uint64_t memory, rk_error *error);

/* The thread's function; `listener` is set by now. */
void *rk_engine_run(void *argument);

/* Ends the job with this reason. */
void rk_engine_fail(rk_engine *engine, reknit_status status, const rk_error *error);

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

/* Takes what has arrived on those, and answers what can be answered by now. */
void rk_desk_attend(rk_engine *engine, const struct pollfd *fds);

/* The trainer's connection has closed. */
void rk_verdict_note_death(rk_engine *engine);

/* These turn a request into its reply. They return false to be asked again later. */
bool rk_verdict_on_join(rk_engine *engine, rk_note *note);
bool rk_verdict_on_exit(rk_engine *engine, rk_note *note);

/* Appends JSON. */
void rk_status_describe(const rk_engine *engine, rk_buffer *text);
