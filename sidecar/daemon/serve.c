/* Takes each trainer's next call where the ledger routes it. */
#include "base/clock.h"
#include "daemon/engine.h"

void rk_serve_take_stock(rk_engine *engine) {
    rk_journal *journal = &engine->journal;
    journal->needed_from = journal->wanted_from = RK_NO_POSITION;
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        rk_life *life = engine->trainers[local].life;
        const rk_cursor *cursor = &engine->ledger.cursors[local];
        /* Until it has loaded, a trainer may have all of them still to replay. */
        journal->wanted_from = RK_MIN(journal->wanted_from, cursor->loaded ? cursor->position : 0);
        if (life) {
            rk_life_look(life, journal);
            uint64_t in_use = rk_life_oldest_in_use(life);
            journal->needed_from = RK_MIN(journal->needed_from, in_use);
        }
    }
}

static uint8_t vote(rk_engine *engine, rk_call_kind kind, int64_t now) {
    uint8_t flags = rk_ledger_vote(&engine->ledger, kind);
    if (kind == RK_CALL_CHECKPOINT) {
        bool save = engine->view.roster.policy.has_checkpoint_dir && rk_engine_is_chief(engine) &&
                    rk_scribe_due(engine->scribe);
        return save ? flags | RK_FLAG_SAVE : flags;
    }
    bool due = engine->ledger.held.setup_ended &&
               (now >= engine->checkpoint_due_at || rk_journal_half_full(&engine->journal));
    return due ? flags | RK_FLAG_CHECKPOINT_DUE : flags;
}

static void add_difference(rk_tally *balance, rk_tally plus, rk_tally minus) {
    balance->count += plus.count - minus.count;
    balance->hash += plus.hash - minus.hash;
}

/* What a set-up has led to is in the first checkpoint, and from then on does not count. */
static rk_tally balance_of_messages(const rk_engine *engine) {
    bool with_setup = engine->ledger.held.checkpoint == 0;
    const rk_tally none = {0};
    rk_tally balance = engine->journal.letters.sent;
    add_difference(&balance, with_setup ? engine->journal.setup_letters.sent : none, none);
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        const rk_exchange *exchange = &engine->trainers[local].exchange;
        add_difference(&balance, none, exchange->received);
        add_difference(&balance, none, with_setup ? exchange->received_in_setup : none);
    }
    return balance;
}

/* Every process of this worker has come to the journal's end. */
static reknit_status run(rk_engine *engine, bool *moved, rk_error *error) {
    rk_life *first = engine->trainers[0].life;
    const rk_signature *signature = &first->request.signature;
    rk_part parts[RK_MAX_PROCESSES];
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        rk_life *life = engine->trainers[local].life;
        RK_TRY(rk_signatures_compare(signature, first->rank, &life->request.signature, life->rank,
                                     engine->ledger.held.done, error));
        parts[local] = (rk_part){&life->request, life->input, rk_life_lendable_input(life)};
    }
    engine->call_began_us = rk_now_us();
    uint8_t flags = vote(engine, signature->kind, engine->call_began_us / 1000);
    bool ordinary = false;
    RK_TRY(rk_pilot_offer(&engine->pilot, flags, &ordinary, error));
    *moved |= ordinary || rk_engine_is_in_call(engine);
    if (!ordinary) {
        return REKNIT_OK;
    }
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        engine->trainers[local].life->ran_live = true;
    }
    engine->caller = engine->ledger.processes == 1 ? first : NULL;
    return rk_live_call_start(&engine->call, parts, flags, balance_of_messages(engine), error);
}

bool rk_serve_carries_messages(const rk_engine *engine) {
    const rk_ledger *ledger = &engine->ledger;
    return ledger->mode == RK_LIVE && !ledger->held.diverged &&
           ledger->standing.failure == REKNIT_OK && !rk_roster_ended(&engine->view.roster);
}

static reknit_status exchange(rk_engine *engine, rk_trainer *trainer, bool *moved,
                              rk_error *error) {
    rk_life *life = trainer->life;
    if (engine->ledger.job_finished) {
        return REKNIT_FINISHED;
    }
    if (!rk_serve_carries_messages(engine)) {
        return REKNIT_OK;
    }
    bool done;
    RK_TRY(rk_exchange_advance(&trainer->exchange, life, &life->reply.result, &done, error));
    if (done) {
        rk_answer_exchange(engine, trainer);
        *moved = true;
    }
    return REKNIT_OK;
}

static reknit_status route(rk_engine *engine, rk_trainer *trainer, bool *moved, uint32_t *runnable,
                           rk_error *error) {
    rk_life *life = trainer->life;
    const rk_signature *signature = &life->request.signature;
    uint64_t position =
        rk_life_cursor(life, &engine->journal)->loaded
            ? RK_NO_POSITION
            : rk_journal_find_setup(&engine->journal, signature, life->next_unkeyed);
    rk_route way = rk_ledger_route(&engine->ledger, life->local, signature->kind, &position);
    *runnable += way == RK_ROUTE_RUN;
    if (way == RK_ROUTE_RUN || way == RK_ROUTE_WAIT) {
        return REKNIT_OK;
    }
    *moved = true;
    return rk_answer_from_journal(engine, trainer, way, position, error);
}

static reknit_status attend_to(rk_engine *engine, rk_trainer *trainer, bool *moved,
                               uint32_t *runnable, rk_error *error) {
    rk_life *life = trainer->life;
    const rk_ledger *ledger = &engine->ledger;
    RK_TRY(rk_life_fetch(life, &engine->journal, error));
    if (rk_serve_carries_messages(engine)) {
        RK_TRY(rk_exchange_send_ahead(&trainer->exchange, life, moved, error));
        RK_TRY(rk_relays_drive(&trainer->relays, life, moved, error));
    }
    /* A failed job's trainer waits until the roster says so, for all to learn the same reason. */
    if (!life->has_request || (ledger->standing.failure != REKNIT_OK && !ledger->job_finished)) {
        return REKNIT_OK;
    }
    rk_answer_note_replay(engine, life);
    if (rk_request_is_worlds(&life->request) && !life->past_barrier) {
        return route(engine, trainer, moved, runnable, error);
    }
    return exchange(engine, trainer, moved, error);
}

static void stop(rk_engine *engine, rk_trainer *trainer, reknit_status status, rk_error *error) {
    if (engine->ledger.job_finished) {
        rk_desk_dismiss(engine, trainer, REKNIT_FINISHED, "the job has finished");
    } else if (status == REKNIT_INVALID) {
        rk_error_prefix(error, "the trainer has damaged its shared memory");
        rk_verdict_note_death(engine, trainer);
        rk_desk_dismiss(engine, trainer, REKNIT_RESTART, error->text);
    } else {
        rk_engine_fail(engine, status, error);
    }
}

bool rk_serve(rk_engine *engine) {
    bool moved = false;
    uint32_t runnable = 0;
    rk_error error;
    rk_serve_take_stock(engine);
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        rk_trainer *trainer = &engine->trainers[local];
        reknit_status status =
            trainer->life ? attend_to(engine, trainer, &moved, &runnable, &error) : REKNIT_OK;
        if (status != REKNIT_OK) {
            stop(engine, trainer, status, &error);
            return true;
        }
    }
    reknit_status status = rk_serve_carries_messages(engine)
                               ? rk_pilot_drive_groups(&engine->pilot, &moved, &error)
                               : REKNIT_OK;
    if (status == REKNIT_OK && runnable == engine->ledger.processes &&
        !rk_engine_is_in_call(engine)) {
        status = run(engine, &moved, &error);
    }
    if (status != REKNIT_OK) {
        rk_engine_fail(engine, status, &error);
    }
    return moved || status != REKNIT_OK;
}
