#include "daemon/engine.h"

#include <inttypes.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "base/clock.h"

/* However busy the data path is, the socket gets a turn this often. */
enum {
    ATTENTION_US = 2000
};

static void prepare_for_trainers(rk_engine *engine) {
    rk_exchange_desk *exchanges = &engine->exchanges;
    exchanges->journal = &engine->journal;
    exchanges->post = engine->post = rk_post_create(&engine->journal, engine->mesh);
    exchanges->pilot = &engine->pilot;
    exchanges->kernels = engine->call.kernels;
    exchanges->verify = engine->settings->verify_replay;
    exchanges->patience_ms = engine->settings->heartbeat_timeout_ms;
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        engine->trainers[local] = (rk_trainer){
            .local = local, .exchange.desk = exchanges, .relays = {.desk = exchanges, .epoll = -1}};
    }
    engine->visitor_count = RK_OTHER_VISITORS + 2 * engine->ledger.processes;
    for (size_t i = 0; i < engine->visitor_count; i++) {
        engine->visitors[i].fd = -1;
    }
}

reknit_status rk_engine_open(rk_engine *engine, uint64_t incarnation, rk_error *error) {
    rk_journal *journal = &engine->journal;
    const rk_roster *roster = &engine->view.roster;
    engine->view.incarnation = incarnation;
    rk_ledger_init(&engine->ledger, incarnation);
    engine->ledger.processes = RK_MAX(engine->settings->processes, 1);
    RK_TRY(rk_journal_open(journal, &engine->ledger, engine->settings->memory_bytes, error));
    engine->catch_up = (rk_transfers){.journal = journal, .mesh = engine->mesh};
    rk_live_call_init(&engine->call, journal, engine->mesh, roster);
    engine->pilot = (rk_pilot){.call = &engine->call,
                               .trainers = engine->trainers,
                               .settings = engine->settings,
                               .herald = engine->herald};
    prepare_for_trainers(engine);
    return rk_scribe_start(engine->settings, journal, engine->herald, engine->mailbox->data_bell,
                           &engine->scribe, error);
}

/* Those that wait in init stay. */
static void dismiss_trainers(rk_engine *engine, rk_trainer_fate fate, reknit_status status,
                             const char *reason) {
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        rk_trainer *trainer = &engine->trainers[local];
        if (trainer->life) {
            trainer->fate = fate;
            rk_desk_dismiss(engine, trainer, status, reason);
        }
    }
}

/* The receiver may only be restarting, so a rollback, which brings all into step, gets one try. */
static bool rollback_may_make_room(const rk_engine *engine) {
    const rk_rollback *last = &engine->view.roster.rollback;
    bool tried = last->repeats > 0 && last->to.position == engine->ledger.held.checkpoint;
    return !tried && engine->ledger.mode == RK_LIVE && rk_exchange_has_outrun(&engine->exchanges);
}

void rk_engine_fail(rk_engine *engine, reknit_status status, const rk_error *error) {
    if (status == REKNIT_RESTART ||
        (status == REKNIT_NO_MEMORY && rollback_may_make_room(engine))) {
        rk_ledger_diverge(&engine->ledger, error->text);
        return;
    }
    rk_error reason = *error;
    if (status == REKNIT_NO_MEMORY) {
        rk_error_prefix(&reason, "%s %d is out of memory",
                        engine->ledger.processes > 1 ? "slot" : "rank", engine->ledger.slot);
    } else if (status != REKNIT_MISMATCH) {
        status = REKNIT_FAILED;
    }
    rk_ledger_fail(&engine->ledger, status, reason.text);
    if (engine->ledger.role == RK_ROLE_UNDERSTUDY) {
        engine->unfit = true;
        rk_verdict_tell_refusal(&reason);
        dismiss_trainers(engine, RK_TRAINER_REFUSED, status, reason.text);
    }
}

/* Lets go of the input of a call that is no longer in flight. */
static void release_caller(rk_engine *engine) {
    if (engine->caller && engine->caller != engine->trainers[0].life) {
        rk_life_destroy(engine->caller, &engine->journal);
    }
    engine->caller = NULL;
}

static void send_trainers_back(rk_engine *engine, const char *reason) {
    dismiss_trainers(engine, RK_TRAINER_SENT_BACK, REKNIT_RESTART, reason);
    rk_journal_drop_letters(&engine->journal);
}

static void pause_for_epoch(rk_engine *engine) {
    const rk_roster *roster = &engine->view.roster;
    rk_mesh_enter(engine->mesh, roster, engine->ledger.seat);
    rk_live_call_enter(&engine->call);
    if (engine->ledger.role == RK_ROLE_RETIRING) {
        send_trainers_back(engine, "this worker has handed its slot over");
    }
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        rk_exchange_pause(&engine->trainers[local].exchange);
    }
    rk_post_enter(engine->post);
    rk_pause_enter_epoch(&engine->pause, roster, engine->ledger.role == RK_ROLE_ACTIVE);
}

static void take_step(rk_engine *engine, rk_ledger_step step) {
    rk_pilot_abandon(&engine->pilot);
    rk_live_call_abandon(&engine->call);
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        if (engine->trainers[local].life) {
            rk_life_withdraw_preview(engine->trainers[local].life);
        }
    }
    release_caller(engine);
    rk_transfers_abandon(&engine->catch_up);
    switch (step) {
    case RK_STEP_FORGET:
        send_trainers_back(engine, "this worker is no longer in the ring");
        rk_mesh_enter(engine->mesh, &engine->view.roster, RK_NO_SLOT);
        engine->pause.active = false;
        rk_post_enter(engine->post);
        for (uint32_t local = 0; local < engine->ledger.processes; local++) {
            engine->trainers[local].deaths = 0;
        }
        break;
    case RK_STEP_ROLL_BACK:
        send_trainers_back(engine, "the job rolls back to a checkpoint, so every trainer restarts");
        break;
    case RK_STEP_PAUSE:
        pause_for_epoch(engine);
        break;
    case RK_STEP_COMMIT:
        rk_journal_commit(&engine->journal);
        return;
    default:
        rk_live_call_end_loans(&engine->call);
        rk_transfers_start(&engine->catch_up, &engine->view.plan, &engine->journal.committed);
        engine->pause.planned_at = rk_now_ms();
    }
    rk_journal_conform(&engine->journal);
}

static bool follow_view(rk_engine *engine) {
    if (!rk_mailbox_take_view(engine->mailbox, &engine->view)) {
        return false;
    }
    rk_ledger_step step;
    while ((step = rk_ledger_follow(&engine->ledger, &engine->view)) != RK_STEP_NONE) {
        take_step(engine, step);
    }
    if (engine->view.failure != REKNIT_OK) {
        dismiss_trainers(engine, RK_TRAINER_JOINED, engine->view.failure, engine->view.reason);
    }
    return true;
}

/* Nothing can be trained before these reads, so they may as well block this thread. */
static reknit_status consult_disk(rk_engine *engine, rk_error *error) {
    const rk_view *view = &engine->view;
    const char *directory = engine->settings->checkpoint_dir;
    if (view->roster.policy.has_checkpoint_dir && view->roster.epoch == 1) {
        RK_TRY(rk_vault_find_mark(directory, engine->mark, error));
    }
    if (!view->plan.from_disk) {
        return REKNIT_OK;
    }
    return rk_snapshot_restore(&engine->journal, directory, &view->roster, &view->plan, error);
}

static reknit_status catch_up(rk_engine *engine, bool *moved, rk_error *error) {
    RK_TRY(rk_transfers_drive(&engine->catch_up, moved, error));
    if (rk_transfers_done(&engine->catch_up)) {
        RK_TRY(consult_disk(engine, error));
        rk_ledger_synced(&engine->ledger, &engine->view.plan);
        engine->pause.synced_at = rk_now_ms();
        *moved = true;
    }
    return REKNIT_OK;
}

/* Once, as replicas that have drifted apart stay so. */
static void tell_of_divergence(rk_engine *engine) {
    const rk_slot_set *odd_ones = &engine->call.census.odd_ones;
    uint64_t step = engine->journal.committed.step;
    if (engine->told_of_divergence || rk_slot_set_count(odd_ones) == 0) {
        return;
    }
    engine->told_of_divergence = true;
    rk_slot_set_text ranks = rk_slot_set_describe(odd_ones, engine->ledger.processes);
    rk_announce(engine->herald, RK_WARN, "replicas_diverged",
                RK_FIELDS(RK_TEXT("ranks", ranks.text), RK_NUMBER("step", step)),
                "At step %" PRIu64 ", the shared checkpoint of rank %s differs from the others'. "
                "A recovery would copy any one of them, so put what differs in the local part.",
                step, ranks.text);
}

static void after_checkpoint(rk_engine *engine, uint8_t flags) {
    tell_of_divergence(engine);
    if (flags & RK_FLAG_SAVE) {
        rk_snapshot *snapshot =
            rk_snapshot_take(&engine->journal, &engine->view.roster, rk_engine_is_chief(engine));
        if (snapshot) {
            rk_scribe_submit(engine->scribe, snapshot);
        } else {
            rk_ledger_saved(&engine->ledger, engine->ledger.held.checkpoint, true);
        }
    }
    if (flags & RK_FLAG_HOLD) {
        rk_pause_begin(&engine->pause);
    }
}

/* A successor of the trainer that made the call may be elsewhere in the history. */
static void preview_result(rk_engine *engine) {
    rk_span settled = rk_live_call_settled(&engine->call);
    for (uint32_t local = 0; settled.length > 0 && local < engine->ledger.processes; local++) {
        rk_life *life = engine->trainers[local].life;
        if (life && life->ran_live) {
            rk_life_preview(life, settled);
        }
    }
}

static reknit_status run_call(rk_engine *engine, bool *moved, rk_error *error) {
    const rk_entry *entry = &engine->call.entry;
    RK_TRY(rk_live_call_drive(&engine->call, moved, error));
    if (engine->ledger.in_flight) {
        preview_result(engine);
        return REKNIT_OK;
    }
    release_caller(engine);
    rk_status_time_call(engine);
    rk_pause_end(&engine->pause, engine->herald, engine->journal.committed.step);
    if (entry->signature.kind == RK_CALL_CHECKPOINT) {
        after_checkpoint(engine, entry->flags);
    }
    return REKNIT_OK;
}

static reknit_status steer_call(rk_engine *engine, bool *moved, rk_error *error) {
    uint64_t done = engine->ledger.held.done;
    RK_TRY(rk_pilot_drive(&engine->pilot, moved, error));
    if (engine->ledger.held.done > done) {
        rk_status_time_call(engine);
        rk_pause_end(&engine->pause, engine->herald, engine->journal.committed.step);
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
    } else if (rk_serve_carries_messages(engine)) {
        status = rk_post_drive(engine->post, &moved, &error);
    }
    if (status == REKNIT_OK && rk_engine_is_in_call(engine) && !ledger->held.diverged) {
        status = (ledger->in_flight ? run_call : steer_call)(engine, &moved, &error);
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
    rk_mailbox_post_progress(engine->mailbox, rk_status_progress(engine));
    rk_mailbox_post_standing(engine->mailbox, &engine->ledger.standing);
    rk_status_post(engine);
}

enum {
    BELL,
    MESH,
    TRAINERS, /* each one's bell and relays, and then the desk's */
    MOST_DESCRIPTORS = TRAINERS + 2 * RK_MAX_PROCESSES + 1 + RK_MAX_VISITORS
};

static void clear_bell(const struct pollfd *bell) {
    eventfd_t rings;
    if (bell->revents) {
        eventfd_read(bell->fd, &rings);
    }
}

/* Looks at everything but the data path, after waiting for at most `timeout_ms`, or -1. */
static void attend(rk_engine *engine, int64_t timeout_ms) {
    uint32_t processes = engine->ledger.processes;
    struct pollfd fds[MOST_DESCRIPTORS];
    struct pollfd *desk = &fds[TRAINERS + 2 * processes];
    fds[BELL] = (struct pollfd){engine->mailbox->data_bell, POLLIN, 0};
    fds[MESH] = (struct pollfd){rk_mesh_fd(engine->mesh), POLLIN, 0};
    for (uint32_t local = 0; local < processes; local++) {
        rk_trainer *trainer = &engine->trainers[local];
        rk_life *life = trainer->life;
        int relays = rk_serve_carries_messages(engine) ? rk_relays_fd(&trainer->relays) : -1;
        fds[TRAINERS + 2 * local] = (struct pollfd){life ? life->bell : -1, POLLIN, 0};
        fds[TRAINERS + 2 * local + 1] = (struct pollfd){relays, POLLIN, 0};
        if (timeout_ms != 0 && life && !rk_life_doze(life)) {
            timeout_ms = 0;
        }
    }
    rk_desk_descriptors(engine, desk);
    timeout_ms = rk_pilot_timeout(&engine->pilot, timeout_ms);
    poll(fds, (nfds_t)(desk - fds) + 1 + engine->visitor_count,
         (int)rk_desk_timeout(engine, rk_impasse_timeout(engine, timeout_ms)));
    clear_bell(&fds[BELL]);
    for (uint32_t local = 0; local < processes; local++) {
        if (engine->trainers[local].life) {
            rk_life_rouse(engine->trainers[local].life);
        }
        clear_bell(&fds[TRAINERS + 2 * local]);
    }
    rk_scribe_collect(engine->scribe);
    rk_desk_attend(engine, desk);
    rk_impasse_look(engine);
    tell_member(engine);
}

/* The trainer has its answer and no further call, and may share this processor. */
static bool awaits_trainer(const rk_engine *engine) {
    const rk_life *life = engine->trainers[0].life;
    return life && life->published <= life->completed;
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
        bool was_in_call = engine->ledger.in_flight;
        worked |= move_data(engine);
        worked |= rk_serve(engine);
        int64_t now = rk_now_us();
        if (worked) {
            worked_at = now;
            may_sleep = false;
        }
        /* A recovery waits for the standing, which should not wait for the spinning to end. */
        if (worked && (engine->pause.active || engine->ledger.mode != RK_LIVE)) {
            tell_member(engine);
        }
        if (now - worked_at >= RK_SPIN_US || now - attended_at >= ATTENTION_US) {
            if (may_sleep) {
                tell_member(engine);
            }
            attend(engine, may_sleep ? timeout_ms : 0);
            attended_at = rk_now_us();
            may_sleep = now - worked_at >= RK_SPIN_US;
        } else if (!worked || (was_in_call && awaits_trainer(engine))) {
            sched_yield();
        }
    }
    return NULL;
}
