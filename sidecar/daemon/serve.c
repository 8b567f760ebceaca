/* Answers the trainer's calls, as the ledger routes them. */
#include <inttypes.h>

#include "base/clock.h"
#include "daemon/engine.h"

/* A checkpoint is due once a replay would take this long, or, where checkpoints are slow, once the
 * last one has paid for itself this many times over. */
enum {
    LONGEST_REPLAY_MS = 5000,
    CHECKPOINT_COST_RATIO = 20
};

void rk_serve_pin_results(rk_engine *engine) {
    const rk_ledger *ledger = &engine->ledger;
    /* Until it has loaded, a trainer may have all of them still to replay. */
    engine->journal.needed_from =
        engine->life && ledger->trainer_loaded
            ? RK_MIN(ledger->trainer_position, rk_life_oldest_in_use(engine->life))
            : 0;
}

static uint8_t vote(rk_engine *engine, rk_call_kind kind, int64_t now) {
    uint8_t flags = rk_ledger_vote(&engine->ledger, kind);
    if (kind == RK_CALL_CHECKPOINT) {
        bool save = engine->view.roster.policy.has_checkpoint_dir && rk_engine_is_chief(engine) &&
                    rk_scribe_due(engine->scribe);
        return save ? flags | RK_FLAG_SAVE : flags;
    }
    bool due = engine->ledger.trainer_loaded &&
               (now >= engine->checkpoint_due_at || rk_journal_half_full(&engine->journal));
    return due ? flags | RK_FLAG_CHECKPOINT_DUE : flags;
}

static reknit_status run(rk_engine *engine, rk_error *error) {
    rk_life *life = engine->life;
    rk_serve_pin_results(engine);
    engine->caller = life;
    life->ran_live = true;
    engine->call_began_at = rk_now_ms();
    return rk_live_call_start(&engine->call, &life->request, life->input,
                              vote(engine, life->request.signature.kind, engine->call_began_at),
                              error);
}

/* A set-up call's input may differ on purpose, as random initial weights do. */
static reknit_status verify_input(rk_engine *engine, const rk_entry *entry, uint64_t position,
                                  const rk_slot_set *contributors, rk_error *error) {
    const rk_life *life = engine->life;
    uint32_t slot = (uint32_t)engine->ledger.slot;
    if (!(entry->flags & RK_ENTRY_HASHED) || life->ran_live ||
        !rk_slot_set_has(contributors, slot)) {
        return REKNIT_OK;
    }
    rk_span input = rk_live_call_input(&life->request, contributors, slot);
    if (rk_census_hash(life->input + input.offset, input.length) ==
        rk_entry_input_hash(entry, engine->journal.arena.base, engine->view.roster.slot_count,
                            slot)) {
        return REKNIT_OK;
    }
    rk_error_set(error,
                 "rank %" PRIu32
                 " does not repeat itself after a restart: its input to call %" PRIu64
                 ", %s, differs from the original's",
                 slot, position, rk_signature_describe(&entry->signature).text);
    if (engine->ledger.trainer_loaded) {
        return REKNIT_MISMATCH;
    }
    rk_log(RK_WARN, "replay_differs",
           RK_FIELDS(RK_NUMBER("slot", slot), RK_NUMBER("call", position)),
           "In set-up, %s. It gets the original result.", error->text);
    return REKNIT_OK;
}

static reknit_status read_entry(rk_engine *engine, uint64_t position, rk_reply *reply,
                                rk_error *error) {
    rk_life *life = engine->life;
    const rk_signature *wanted = &life->request.signature;
    const rk_entry *entry = rk_journal_entry(&engine->journal, position);
    RK_ASSERT(entry);
    if (!rk_signature_equal(wanted, &entry->signature)) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "rank %d does not repeat itself after a restart: it called %s where call "
                       "%" PRIu64 " was %s",
                       engine->ledger.slot, rk_signature_describe(wanted).text, position,
                       rk_signature_describe(&entry->signature).text);
    }
    if (wanted->key == 0) {
        life->next_unkeyed = position + 1;
    }
    uint32_t workers = engine->view.roster.slot_count;
    reply->result = rk_entry_result(entry, workers);
    reply->ranks = rk_entry_contributors(entry, engine->journal.arena.base, workers);
    reply->checkpoint_due = entry->flags & RK_FLAG_CHECKPOINT_DUE;
    return verify_input(engine, entry, position, &reply->ranks, error);
}

static void read_checkpoint(rk_engine *engine, rk_reply *reply) {
    const rk_checkpoint *checkpoint = &engine->journal.committed;
    reply->step = checkpoint->step;
    reply->result = rk_checkpoint_shared(checkpoint);
    reply->local = checkpoint->locals[engine->ledger.slot];
    engine->checkpoint_due_at = rk_now_ms() + LONGEST_REPLAY_MS;
}

static void pass(rk_engine *engine) {
    if (engine->life->request.signature.kind == RK_CALL_FINALIZE) {
        engine->fate = RK_TRAINER_FINALIZED;
        return;
    }
    int64_t now = rk_now_ms();
    int64_t cost =
        engine->pause.paused_at < engine->call_began_at ? now - engine->call_began_at : 0;
    engine->checkpoint_due_at = now + RK_MAX(LONGEST_REPLAY_MS, CHECKPOINT_COST_RATIO * cost);
}

static void note_replay(rk_engine *engine) {
    rk_life *life = engine->life;
    if (life->catching_up && !rk_ledger_replaying(&engine->ledger)) {
        life->catching_up = false;
        rk_log(RK_INFO, "replay_done",
               RK_FIELDS(RK_NUMBER("slot", engine->ledger.slot), RK_NUMBER("calls", life->replayed),
                         RK_NUMBER("step", engine->journal.committed.step),
                         RK_NUMBER("replay_ms", rk_now_ms() - life->born_at_ms)),
               "Rank %d has caught up, with %" PRIu64 " calls answered from the journal.",
               engine->ledger.slot, life->replayed);
    }
}

static void trace(const rk_engine *engine, uint64_t position) {
    const rk_life *life = engine->life;
    rk_signature_text signature = rk_signature_describe(&life->request.signature);
    const char *mode = life->ran_live ? "live" : "replayed";
    rk_log(RK_INFO, "call",
           RK_FIELDS(RK_NUMBER("rank", engine->ledger.slot), RK_NUMBER("position", position),
                     RK_TEXT("signature", signature.text), RK_TEXT("site", life->request.site),
                     RK_TEXT("mode", mode)),
           "Rank %d made call %" PRIu64 ", %s.", engine->ledger.slot, position, mode);
}

static reknit_status take_route(rk_engine *engine, rk_route route, uint64_t position,
                                rk_error *error) {
    rk_life *life = engine->life;
    rk_reply reply = {.ranks = engine->ledger.held.active};
    switch (route) {
    case RK_ROUTE_WAIT:
        return REKNIT_OK;
    case RK_ROUTE_RUN:
        return run(engine, error);
    case RK_ROUTE_SERVE:
        RK_TRY(read_entry(engine, position, &reply, error));
        break;
    case RK_ROUTE_LOAD:
        read_checkpoint(engine, &reply);
        position = engine->ledger.held.setup_count - 1;
        break;
    case RK_ROUTE_PASS:
        pass(engine);
        break;
    case RK_ROUTE_UNKNOWN:
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "rank %d does not repeat itself after a restart: it called %s where the "
                       "job's set-up had ended with load_checkpoint()",
                       engine->ledger.slot, rk_signature_describe(&life->request.signature).text);
    case RK_ROUTE_EVICTED:
        return RK_FAIL(error, REKNIT_FAILED,
                       "rank %d cannot replay: the results since the last checkpoint did not fit "
                       "in memory. Checkpoint more often, or raise the memory setting",
                       engine->ledger.slot);
    case RK_ROUTE_TOO_LATE:
        rk_desk_dismiss_trainer(engine, REKNIT_FINISHED, "the job has finished");
        return REKNIT_OK;
    }
    if (engine->settings->trace) {
        trace(engine, position == RK_NO_POSITION ? engine->ledger.held.done : position);
    }
    life->replayed++;
    note_replay(engine);
    reply.replaying = rk_ledger_replaying(&engine->ledger);
    bool is_result = route == RK_ROUTE_SERVE && engine->ledger.trainer_loaded;
    rk_life_answer(life, &reply, is_result ? position : RK_NO_POSITION);
    return REKNIT_OK;
}

/* Set-up is final, and a rollback leaves it as it is. */
static bool rollback_may_help(const rk_ledger *ledger, rk_route route) {
    return route == RK_ROUTE_EVICTED || (route == RK_ROUTE_SERVE && ledger->trainer_loaded);
}

bool rk_serve(rk_engine *engine) {
    rk_life *life = engine->life;
    rk_ledger *ledger = &engine->ledger;
    if (!life) {
        return false;
    }
    rk_error error;
    if (rk_life_fetch(life, (uint32_t)ledger->slot, &engine->view.roster, &error) != REKNIT_OK) {
        rk_error_prefix(&error, "the trainer has damaged its shared memory");
        rk_verdict_note_death(engine);
        rk_desk_dismiss_trainer(engine, REKNIT_RESTART, error.text);
        return true;
    }
    /* A failed job's trainer waits until the roster says so, for all to learn the same reason. */
    if (!life->has_request || (ledger->standing.failure != REKNIT_OK && !ledger->job_finished)) {
        return false;
    }
    note_replay(engine);
    const rk_signature *signature = &life->request.signature;
    uint64_t position = ledger->trainer_loaded ? RK_NO_POSITION
                                               : rk_journal_find_setup(&engine->journal, signature,
                                                                       life->next_unkeyed);
    rk_route route = rk_ledger_route(ledger, signature->kind, &position);
    reknit_status status = take_route(engine, route, position, &error);
    if (status != REKNIT_OK && ledger->job_finished) {
        rk_desk_dismiss_trainer(engine, REKNIT_FINISHED, "the job has finished");
    } else if (status != REKNIT_OK && rollback_may_help(ledger, route)) {
        rk_ledger_diverge(ledger, error.text);
    } else if (status != REKNIT_OK) {
        rk_engine_fail(engine, status, &error);
    }
    return route != RK_ROUTE_WAIT;
}
