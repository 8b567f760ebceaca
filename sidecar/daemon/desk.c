/* The socket: the trainers' connections, and those of reknit-exec and `reknit status`. */
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "daemon/engine.h"

static void close_descriptors(rk_note *note) {
    for (; note->fd_count > 0; note->fd_count--) {
        close(note->fds[note->fd_count - 1]);
    }
}

static void close_visitor(rk_visitor *visitor) {
    if (visitor->waiting) {
        close_descriptors(&visitor->note);
    }
    visitor->trainer = NULL;
    close(visitor->fd);
    visitor->fd = -1;
    visitor->waiting = false;
}

void rk_desk_dismiss(rk_engine *engine, rk_trainer *trainer, reknit_status status,
                     const char *reason) {
    rk_life *life = trainer->life;
    if (life && status != REKNIT_OK) {
        rk_life_end(life, status, reason);
    }
    rk_exchange_reset(&trainer->exchange);
    rk_relays_close(&trainer->relays);
    if (life && life != engine->caller) {
        rk_life_destroy(life, &engine->journal);
    }
    close_visitor(trainer->visitor);
    trainer->visitor = NULL;
    trainer->life = NULL;
    rk_ledger_trainer_left(&engine->ledger, trainer->local);
}

static void see_off(rk_engine *engine, rk_visitor *visitor) {
    if (visitor->trainer) {
        rk_verdict_note_death(engine, visitor->trainer);
        rk_desk_dismiss(engine, visitor->trainer, REKNIT_OK, "");
    } else {
        close_visitor(visitor);
    }
}

static bool refuse(rk_note *note, reknit_status status, const char *text) {
    note->status = status;
    rk_text_copy(note->text, sizeof note->text, text);
    return true;
}

/* NULL, with the note refused, if there is no such process. */
static rk_trainer *trainer_named_in(rk_engine *engine, rk_note *note) {
    uint32_t processes = engine->ledger.processes;
    if (processes > 1 && note->rank >= processes) {
        rk_error error;
        rk_error_set(&error, "LOCAL_RANK must be below the processes setting, which is %" PRIu32,
                     processes);
        refuse(note, REKNIT_INVALID, error.text);
        return NULL;
    }
    return &engine->trainers[processes > 1 ? note->rank : 0];
}

/* So that workers that differ in these settings differ in their environments. */
static bool add_settings(char *environment, uint32_t processes, rk_transport transport) {
    char whole[RK_ENVIRONMENT_SIZE + 32] = "";
    if (processes > 1) {
        rk_text_append(whole, sizeof whole, RK_ANNOTATION_PREFIX "processes=%" PRIu32 "\n",
                       processes);
    }
    if (transport != RK_TRANSPORT_AUTO) {
        rk_text_append(whole, sizeof whole, RK_ANNOTATION_PREFIX "transport=%s\n",
                       rk_transport_name(transport));
    }
    rk_text_append(whole, sizeof whole, "%s", environment);
    rk_text_mend(whole); /* as the store would, which must not make it differ */
    return rk_text_copy(environment, RK_ENVIRONMENT_SIZE, whole);
}

static bool answer_join(rk_engine *engine, rk_visitor *visitor) {
    rk_note *note = &visitor->note;
    rk_trainer *trainer = visitor->trainer ? visitor->trainer : trainer_named_in(engine, note);
    if (!trainer) {
        return true;
    }
    if (trainer->visitor && (trainer->visitor != visitor || trainer->life)) {
        return refuse(note, REKNIT_INVALID,
                      engine->ledger.processes > 1
                          ? "this worker has a trainer with this LOCAL_RANK already"
                          : "this worker has a trainer already: init may be called once, by one "
                            "process, unless the processes setting says otherwise");
    }
    if (!trainer->visitor) {
        if (!add_settings(note->text, engine->ledger.processes, engine->settings->transport)) {
            return refuse(note, REKNIT_INVALID, "must_match is too long");
        }
        rk_farewell_note_return(engine);
        trainer->visitor = visitor;
        visitor->trainer = trainer;
    }
    return rk_verdict_on_join(engine, trainer, note);
}

static bool answer_grow(rk_engine *engine, rk_trainer *trainer, rk_note *note) {
    rk_error error;
    if (rk_live_call_has_abandoned(&engine->call) && !engine->ledger.job_finished) {
        return false; /* the plan frees that memory, where growing now might evict messages */
    }
    rk_serve_take_stock(engine);
    if (rk_life_grow(trainer->life, &engine->journal, note->value, &error) == REKNIT_OK) {
        return true;
    }
    /* Room may come when a pause ends, or with the end of a dead trainer's call. */
    bool orphan = engine->caller && engine->caller != trainer->life;
    if ((engine->ledger.mode != RK_LIVE || orphan) && !engine->ledger.job_finished) {
        return false;
    }
    engine->journal.wanted_from = RK_NO_POSITION;
    reknit_status status = rk_life_grow(trainer->life, &engine->journal, note->value, &error);
    if (status == REKNIT_OK) {
        return true;
    }
    trainer->fate = RK_TRAINER_STARVED;
    trainer->refusal = error;
    rk_log(RK_ERROR, "out_of_memory", RK_FIELDS(RK_NUMBER("slot", engine->ledger.slot)),
           "The trainer was refused memory: %s.", error.text);
    return refuse(note, status, error.text);
}

static bool answer_relay(rk_trainer *trainer, rk_note *note) {
    if (note->fd_count != 1 || trainer->life->elastic) {
        return refuse(note, REKNIT_INVALID,
                      "a relay takes one socket, in a job that is not elastic");
    }
    rk_error error;
    reknit_status status =
        rk_relays_add(&trainer->relays, trainer->life, note->fds[0], note->rank, &error);
    if (status != REKNIT_OK) {
        return refuse(note, status, error.text);
    }
    note->fd_count = 0;
    return true;
}

static bool answer_trainer(rk_engine *engine, rk_visitor *visitor) {
    rk_trainer *trainer = visitor->trainer;
    rk_note *note = &visitor->note;
    if (!trainer || !trainer->life) {
        return refuse(note, REKNIT_INVALID, "only a trainer can ask for that");
    }
    return note->kind == RK_NOTE_GROW ? answer_grow(engine, trainer, note)
                                      : answer_relay(trainer, note);
}

static bool answer_exit(rk_engine *engine, rk_visitor *visitor) {
    rk_trainer *trainer = trainer_named_in(engine, &visitor->note);
    if (!trainer) {
        return true;
    }
    /* A wrapper may have died and left the real trainer behind. */
    if (trainer->visitor && trainer->visitor != visitor) {
        rk_verdict_note_death(engine, trainer);
        rk_desk_dismiss(engine, trainer, REKNIT_RESTART, "this trainer's parent has ended");
    }
    return rk_verdict_on_exit(engine, trainer, &visitor->note);
}

static bool answer_status(const rk_engine *engine, rk_note *note) {
    rk_buffer text = {0};
    rk_status_describe(engine, &text);
    int fd = memfd_create("reknit-status", MFD_CLOEXEC);
    bool written = fd >= 0 && pwrite(fd, text.data, text.length, 0) == (ssize_t)text.length;
    rk_buffer_free(&text);
    if (fd >= 0) {
        note->fds[note->fd_count++] = fd;
    }
    return written || refuse(note, REKNIT_SYSTEM, "the sidecar cannot write its status");
}

static bool make_answer(rk_engine *engine, rk_visitor *visitor) {
    switch (visitor->note.kind) {
    case RK_NOTE_JOIN:
        return answer_join(engine, visitor);
    case RK_NOTE_GROW:
    case RK_NOTE_RELAY:
        return answer_trainer(engine, visitor);
    case RK_NOTE_EXITED:
        return answer_exit(engine, visitor);
    case RK_NOTE_NOTICE:
        return rk_farewell_answer(engine);
    default:
        return answer_status(engine, &visitor->note);
    }
}

static void answer(rk_engine *engine, rk_visitor *visitor) {
    rk_note *note = &visitor->note;
    if (!make_answer(engine, visitor)) {
        return;
    }
    visitor->waiting = false;
    if (note->kind == RK_NOTE_RELAY) {
        close_descriptors(note);
    }
    rk_error error;
    bool sent = rk_channel_send(visitor->fd, note, &error) == REKNIT_OK;
    if (note->kind == RK_NOTE_STATUS) {
        close_descriptors(note);
    }
    if (visitor->trainer && !visitor->trainer->life) {
        rk_desk_dismiss(engine, visitor->trainer, REKNIT_OK, "");
    } else if (!sent) {
        see_off(engine, visitor);
    }
}

static void listen_to(rk_engine *engine, rk_visitor *visitor) {
    rk_note *note = &visitor->note;
    rk_error error;
    bool out_of_turn = visitor->waiting;
    reknit_status status = rk_channel_receive(visitor->fd, note, &error);
    if (status == REKNIT_OK) {
        if (note->kind != RK_NOTE_RELAY) {
            close_descriptors(note);
        }
        note->status = REKNIT_OK;
        visitor->waiting = true;
        if (note->kind == RK_NOTE_NOTICE) {
            rk_farewell_begin(engine, note);
        }
    } else if (status == REKNIT_MISMATCH) {
        /* Our version, in any note, lets the other side name both. */
        *note = (rk_note){.kind = RK_NOTE_JOIN, .status = status};
        rk_log(RK_ERROR, "peer_refused", NULL, "A trainer was refused: %s.", error.text);
        status = rk_channel_send(visitor->fd, note, &error) == REKNIT_OK ? status : REKNIT_SYSTEM;
    }
    if (status != REKNIT_OK || out_of_turn) {
        see_off(engine, visitor);
    }
}

/* With every place taken, connections that have asked nothing make way in turn. */
static rk_visitor *find_place(rk_engine *engine) {
    for (size_t i = 0; i < engine->visitor_count; i++) {
        if (engine->visitors[i].fd < 0) {
            return &engine->visitors[i];
        }
    }
    for (size_t tries = 0; tries < engine->visitor_count; tries++) {
        rk_visitor *visitor = &engine->visitors[engine->next_to_drop++ % engine->visitor_count];
        if (!visitor->trainer && !visitor->waiting) {
            close_visitor(visitor);
            return visitor;
        }
    }
    return NULL;
}

static void let_in(rk_engine *engine) {
    int fd = accept4(engine->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        return;
    }
    rk_visitor *visitor = find_place(engine);
    if (visitor) {
        visitor->fd = fd;
    } else {
        close(fd);
    }
}

void rk_desk_descriptors(const rk_engine *engine, struct pollfd *fds) {
    fds[0] = (struct pollfd){engine->listener, POLLIN, 0};
    for (size_t i = 0; i < engine->visitor_count; i++) {
        fds[1 + i] = (struct pollfd){engine->visitors[i].fd, POLLIN, 0};
    }
}

int64_t rk_desk_timeout(const rk_engine *engine, int64_t timeout_ms) {
    for (size_t i = 0; i < engine->visitor_count; i++) {
        const rk_visitor *visitor = &engine->visitors[i];
        if (visitor->waiting && visitor->note.kind == RK_NOTE_NOTICE) {
            int64_t left = RK_MAX(engine->farewell.notice.deadline_ms - rk_now_ms(), 0);
            timeout_ms = rk_shorten_timeout(timeout_ms, left);
        }
    }
    return timeout_ms;
}

void rk_desk_attend(rk_engine *engine, const struct pollfd *fds) {
    /* All are heard before any is answered, so that a death is known before its successor asks. */
    for (size_t i = 0; i < engine->visitor_count; i++) {
        if (fds[1 + i].revents) {
            listen_to(engine, &engine->visitors[i]);
        }
    }
    for (size_t i = 0; i < engine->visitor_count; i++) {
        if (engine->visitors[i].waiting) {
            answer(engine, &engine->visitors[i]);
        }
    }
    if (fds[0].revents) {
        let_in(engine);
    }
}
