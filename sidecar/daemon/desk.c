/* The socket: the trainer's connection, and those of reknit-exec and `reknit status`. */
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "daemon/engine.h"

static void close_visitor(rk_visitor *visitor) {
    close(visitor->fd);
    visitor->fd = -1;
    visitor->waiting = false;
}

void rk_desk_dismiss_trainer(rk_engine *engine, reknit_status status, const char *reason) {
    rk_life *life = engine->life;
    if (life && status != REKNIT_OK) {
        rk_life_end(life, status, reason);
    }
    if (life && life != engine->caller) {
        rk_life_destroy(life, &engine->journal);
    }
    close_visitor(engine->trainer);
    engine->trainer = NULL;
    engine->life = NULL;
    rk_ledger_trainer_left(&engine->ledger);
}

static void see_off(rk_engine *engine, rk_visitor *visitor) {
    if (visitor == engine->trainer) {
        rk_verdict_note_death(engine);
        rk_desk_dismiss_trainer(engine, REKNIT_OK, "");
    } else {
        close_visitor(visitor);
    }
}

static bool refuse(rk_note *note, reknit_status status, const char *text) {
    note->status = status;
    rk_text_copy(note->text, sizeof note->text, text);
    return true;
}

static bool answer_join(rk_engine *engine, rk_visitor *visitor) {
    if (engine->trainer && (engine->trainer != visitor || engine->life)) {
        return refuse(&visitor->note, REKNIT_INVALID,
                      "this worker has a trainer already: init may be called once, by one process");
    }
    rk_text_mend(visitor->note.text); /* as the store would, which must not make it differ */
    engine->trainer = visitor;
    return rk_verdict_on_join(engine, &visitor->note);
}

static bool answer_grow(rk_engine *engine, rk_visitor *visitor) {
    if (visitor != engine->trainer || !engine->life) {
        return refuse(&visitor->note, REKNIT_INVALID, "only a trainer can ask for memory");
    }
    rk_error error;
    rk_serve_pin_results(engine);
    reknit_status status =
        rk_life_grow(engine->life, &engine->journal, visitor->note.value, &error);
    if (status == REKNIT_OK) {
        return true;
    }
    /* Room may come when a pause ends, or with the end of a dead trainer's call. */
    bool orphan = engine->caller && engine->caller != engine->life;
    if ((engine->ledger.mode != RK_LIVE || orphan) && !engine->ledger.job_finished) {
        return false;
    }
    engine->fate = RK_TRAINER_STARVED;
    engine->refusal = error;
    rk_log(RK_ERROR, "out_of_memory", RK_FIELDS(RK_NUMBER("slot", engine->ledger.slot)),
           "The trainer was refused memory: %s.", error.text);
    return refuse(&visitor->note, status, error.text);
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
        return answer_grow(engine, visitor);
    case RK_NOTE_EXITED:
        /* A wrapper may have died and left the real trainer behind. */
        if (engine->trainer && engine->trainer != visitor) {
            rk_verdict_note_death(engine);
            rk_desk_dismiss_trainer(engine, REKNIT_RESTART, "this trainer's parent has ended");
        }
        return rk_verdict_on_exit(engine, &visitor->note);
    case RK_NOTE_NOTICE:
        return rk_farewell_answer(engine);
    default:
        return answer_status(engine, &visitor->note);
    }
}

static void close_descriptors(rk_note *note) {
    for (; note->fd_count > 0; note->fd_count--) {
        close(note->fds[note->fd_count - 1]);
    }
}

static void answer(rk_engine *engine, rk_visitor *visitor) {
    rk_note *note = &visitor->note;
    if (!make_answer(engine, visitor)) {
        return;
    }
    visitor->waiting = false;
    rk_error error;
    bool sent = rk_channel_send(visitor->fd, note, &error) == REKNIT_OK;
    if (note->kind == RK_NOTE_STATUS) {
        close_descriptors(note);
    }
    if (visitor == engine->trainer && !engine->life) {
        rk_desk_dismiss_trainer(engine, REKNIT_OK, "");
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
        close_descriptors(note);
        note->status = REKNIT_OK;
        visitor->waiting = true;
        if (note->kind == RK_NOTE_NOTICE) {
            rk_farewell_begin(engine, note);
        } else if (note->kind == RK_NOTE_JOIN && !engine->trainer) {
            rk_farewell_note_return(engine);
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
    for (size_t i = 0; i < RK_MAX_VISITORS; i++) {
        if (engine->visitors[i].fd < 0) {
            return &engine->visitors[i];
        }
    }
    for (size_t tries = 0; tries < RK_MAX_VISITORS; tries++) {
        rk_visitor *visitor = &engine->visitors[engine->next_to_drop++ % RK_MAX_VISITORS];
        if (visitor != engine->trainer && !visitor->waiting) {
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
    for (size_t i = 0; i < RK_MAX_VISITORS; i++) {
        fds[1 + i] = (struct pollfd){engine->visitors[i].fd, POLLIN, 0};
    }
}

int64_t rk_desk_timeout(const rk_engine *engine, int64_t timeout_ms) {
    for (size_t i = 0; i < RK_MAX_VISITORS; i++) {
        const rk_visitor *visitor = &engine->visitors[i];
        if (visitor->waiting && visitor->note.kind == RK_NOTE_NOTICE) {
            int64_t left = RK_MAX(engine->farewell.notice.deadline_ms - rk_now_ms(), 0);
            timeout_ms = timeout_ms < 0 ? left : RK_MIN(timeout_ms, left);
        }
    }
    return timeout_ms;
}

void rk_desk_attend(rk_engine *engine, const struct pollfd *fds) {
    /* All are heard before any is answered, so that a death is known before its successor asks. */
    for (size_t i = 0; i < RK_MAX_VISITORS; i++) {
        if (fds[1 + i].revents) {
            listen_to(engine, &engine->visitors[i]);
        }
    }
    for (size_t i = 0; i < RK_MAX_VISITORS; i++) {
        if (engine->visitors[i].waiting) {
            answer(engine, &engine->visitors[i]);
        }
    }
    if (fds[0].revents) {
        let_in(engine);
    }
}
