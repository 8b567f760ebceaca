#include "daemon/engine.h"

#include <inttypes.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "base/clock.h"

/* However busy the data path is, the socket gets a turn this often. */
enum {
    ATTENTION_US = 2000
};

reknit_status rk_engine_open(rk_engine *engine, uint64_t incarnation, uint64_t memory,
                             rk_error *error) {
    engine->view.incarnation = incarnation;
    rk_ledger_init(&engine->ledger, incarnation);
    RK_TRY(rk_journal_open(&engine->journal, &engine->ledger, memory, error));
    engine->catch_up = (rk_transfers){.journal = &engine->journal, .mesh = engine->mesh};
    rk_live_call_init(&engine->call, &engine->journal, engine->mesh, &engine->view.roster);
    for (size_t i = 0; i < RK_MAX_VISITORS; i++) {
        engine->visitors[i].fd = -1;
    }
    return REKNIT_OK;
}

void rk_engine_fail(rk_engine *engine, reknit_status status, const rk_error *error) {
    rk_error reason = *error;
    if (status == REKNIT_NO_MEMORY) {
        rk_error_prefix(&reason, "rank %d is out of memory", engine->ledger.slot);
    } else if (status != REKNIT_MISMATCH) {
        status = REKNIT_FAILED;
    }
    rk_ledger_fail(&engine->ledger, status, reason.text);
}

void rk_engine_release_caller(rk_engine *engine) {
    if (engine->caller && engine->caller != engine->life) {
        rk_life_destroy(engine->caller, &engine->journal);
    }
    engine->caller = NULL;
}

static void leave_epoch(rk_engine *engine) {
    rk_live_call_abandon(&engine->call);
    rk_engine_release_caller(engine);
    rk_transfers_abandon(&engine->catch_up);
    rk_mesh_enter(engine->mesh, &engine->view.roster, engine->ledger.slot);
}

static void forget(rk_engine *engine) {
    if (engine->life) {
        engine->fate = RK_TRAINER_EVICTED;
        rk_desk_dismiss_trainer(engine, REKNIT_RESTART,
                                "the ring gave this worker up, so its trainer must start again");
    }
    leave_epoch(engine);
    rk_journal_clear(&engine->journal);
    engine->pause.active = false;
    engine->deaths = 0;
}

static void take_step(rk_engine *engine, rk_ledger_step step) {
    if (step == RK_STEP_FORGET) {
        forget(engine);
    } else if (step == RK_STEP_PAUSE || step == RK_STEP_PAUSE_EMPTY) {
        leave_epoch(engine);
        if (step == RK_STEP_PAUSE_EMPTY) {
            rk_journal_clear(&engine->journal);
        }
        if (!engine->pause.active && engine->view.roster.epoch > 1) {
            engine->pause = (rk_pause){.active = true, .paused_at = rk_now_ms()};
        }
    } else {
        if (step == RK_STEP_SYNC_COMMIT) {
            rk_journal_commit(&engine->journal);
        }
        rk_journal_unstage(&engine->journal);
        rk_transfers_start(&engine->catch_up, &engine->view.plan, &engine->journal.committed);
        engine->pause.planned_at = rk_now_ms();
    }
}

static bool follow_view(rk_engine *engine) {
    if (!rk_mailbox_take_view(engine->mailbox, &engine->view)) {
        return false;
    }
    rk_ledger_step step;
    while ((step = rk_ledger_follow(&engine->ledger, &engine->view)) != RK_STEP_NONE) {
        take_step(engine, step);
    }
    if (engine->view.failure != REKNIT_OK && engine->life) {
        rk_desk_dismiss_trainer(engine, engine->view.failure, engine->view.reason);
    }
    return true;
}

static reknit_status catch_up(rk_engine *engine, bool *moved, rk_error *error) {
    RK_TRY(rk_transfers_drive(&engine->catch_up, moved, error));
    if (rk_transfers_done(&engine->catch_up)) {
        rk_ledger_synced(&engine->ledger, &engine->view.plan);
        engine->pause.synced_at = rk_now_ms();
        *moved = true;
    }
    return REKNIT_OK;
}

/* A pause lasts until a call completes again, which takes the newcomers' replay too. */
static void announce_resumption(rk_engine *engine) {
    const rk_pause *pause = &engine->pause;
    int64_t now = rk_now_ms();
    rk_announce(engine->herald, RK_INFO, "ring_resumed",
                RK_FIELDS(RK_NUMBER("pause_ms", now - pause->paused_at),
                          RK_NUMBER("wait_ms", pause->planned_at - pause->paused_at),
                          RK_NUMBER("transfer_ms", pause->synced_at - pause->planned_at),
                          RK_NUMBER("replay_ms", now - pause->synced_at),
                          RK_NUMBER("step", engine->journal.committed.step),
                          RK_NUMBER("epoch", engine->view.roster.epoch)),
                "Training goes on after a pause of %" PRId64 " ms.", now - pause->paused_at);
}

static reknit_status run_call(rk_engine *engine, bool *moved, rk_error *error) {
    rk_serve_pin_results(engine);
    RK_TRY(rk_live_call_drive(&engine->call, moved, error));
    if (!engine->ledger.in_flight) {
        rk_engine_release_caller(engine);
        if (engine->pause.active) {
            engine->pause.active = false;
            announce_resumption(engine);
        }
    }
    return REKNIT_OK;
}

static bool move_data(rk_engine *engine) {
    const rk_ledger *ledger = &engine->ledger;
    if (ledger->standing.failure != REKNIT_OK || rk_roster_ended(&engine->view.roster)) {
        return false;
    }
    bool moved = false;
    rk_error error;
    reknit_status status = REKNIT_OK;
    if (ledger->mode == RK_SYNCING) {
        status = catch_up(engine, &moved, &error);
    } else if (ledger->in_flight) {
        status = run_call(engine, &moved, &error);
    }
    if (status != REKNIT_OK) {
        rk_engine_fail(engine, status, &error);
    }
    return moved;
}

static void tell_member(rk_engine *engine) {
    int broken = rk_mesh_broken(engine->mesh, NULL);
    if (broken != RK_NO_SLOT) {
        rk_ledger_link_broke(&engine->ledger, (uint32_t)broken);
    }
    rk_mailbox_post_progress(engine->mailbox, engine->ledger.held.done,
                             engine->journal.committed.step);
    rk_mailbox_post_standing(engine->mailbox, &engine->ledger.standing);
}

enum {
    BELL,
    MESH,
    TRAINER_BELL,
    DESK,
    DESCRIPTORS = DESK + 1 + RK_MAX_VISITORS
};

static void clear_bell(const struct pollfd *bell) {
    eventfd_t rings;
    if (bell->revents) {
        eventfd_read(bell->fd, &rings);
    }
}

/* Looks at everything but the data path, after waiting for at most `timeout_ms`, or -1. */
static void attend(rk_engine *engine, int64_t timeout_ms) {
    rk_life *life = engine->life;
    struct pollfd fds[DESCRIPTORS] = {
        [BELL] = {engine->mailbox->data_bell, POLLIN, 0},
        [MESH] = {rk_mesh_fd(engine->mesh), POLLIN, 0},
        [TRAINER_BELL] = {life ? life->wake_sidecar : -1, POLLIN, 0},
    };
    rk_desk_descriptors(engine, &fds[DESK]);
    if (timeout_ms != 0 && life && !rk_life_doze(life)) {
        timeout_ms = 0;
    }
    poll(fds, DESCRIPTORS, (int)timeout_ms);
    if (life) {
        rk_life_rouse(life);
    }
    clear_bell(&fds[BELL]);
    clear_bell(&fds[TRAINER_BELL]);
    rk_desk_attend(engine, &fds[DESK]);
    tell_member(engine);
}

void *rk_engine_run(void *argument) {
    rk_engine *engine = argument;
    int64_t worked_at = 0;
    int64_t attended_at = 0;
    bool may_sleep = false; /* nothing has happened since the desk and the member were seen to */
    for (;;) {
        int64_t timeout_ms = rk_mesh_service(engine->mesh);
        bool worked = follow_view(engine);
        worked |= rk_serve(engine);
        worked |= move_data(engine);
        worked |= rk_serve(engine);
        int64_t now = rk_now_us();
        if (worked) {
            worked_at = now;
            may_sleep = false;
        }
        if (now - worked_at >= RK_SPIN_US || now - attended_at >= ATTENTION_US) {
            if (may_sleep) {
                tell_member(engine);
            }
            attend(engine, may_sleep ? timeout_ms : 0);
            attended_at = rk_now_us();
            may_sleep = now - worked_at >= RK_SPIN_US;
        } else if (!worked) {
            sched_yield();
        }
    }
    return NULL;
}
