#include "protocol/ledger.h"

#include "base/text.h"

void rk_ledger_init(rk_ledger *ledger, uint64_t incarnation) {
    *ledger = (rk_ledger){.slot = RK_NO_SLOT, .standing.incarnation = incarnation};
}

static void unstage(rk_ledger *ledger) {
    ledger->held.staged = false;
    ledger->held.staged_held = (rk_slot_set){0};
    ledger->staged_owners = (rk_slot_set){0};
}

static void commit(rk_ledger *ledger) {
    rk_holdings *held = &ledger->held;
    RK_ASSERT(held->staged);
    held->done++;
    held->checkpoint = held->oldest_result = held->done;
    held->local_owners = ledger->staged_owners;
    held->local_held = held->staged_held;
    unstage(ledger);
}

/* From here on nothing of an older epoch completes, so the report stays true. */
static rk_ledger_step pause_for(rk_ledger *ledger, const rk_roster *roster, int slot) {
    bool empty = !ledger->held.has_history;
    if (empty) {
        /* The first ring's members hold all of a history that is still empty. */
        ledger->held = (rk_holdings){.has_history = roster->slots[slot].since_epoch == 1};
    }
    ledger->mode = RK_PAUSED;
    ledger->slot = slot;
    ledger->in_flight = false;
    ledger->standing.has_history = ledger->held.has_history;
    ledger->standing.epoch = roster->epoch;
    ledger->standing.report = ledger->held;
    ledger->standing.link_broken = false;
    return empty ? RK_STEP_PAUSE_EMPTY : RK_STEP_PAUSE;
}

static rk_ledger_step begin_sync(rk_ledger *ledger, const rk_plan *plan) {
    ledger->mode = RK_SYNCING;
    if (ledger->held.staged && plan->checkpoint == ledger->held.done + 1) {
        commit(ledger);
        return RK_STEP_SYNC_COMMIT;
    }
    unstage(ledger);
    return RK_STEP_SYNC;
}

rk_ledger_step rk_ledger_follow(rk_ledger *ledger, const rk_view *view) {
    if (view->incarnation != ledger->standing.incarnation) {
        rk_ledger_init(ledger, view->incarnation);
        return RK_STEP_FORGET;
    }
    const rk_roster *roster = &view->roster;
    ledger->job_finished = roster->phase == RK_PHASE_FINISHED;
    int slot = rk_roster_find(roster, view->incarnation);
    if (slot == RK_NO_SLOT || rk_roster_ended(roster)) {
        return RK_STEP_NONE;
    }
    if (roster->epoch != ledger->standing.epoch) {
        return pause_for(ledger, roster, slot);
    }
    if (ledger->mode == RK_PAUSED && view->plan.epoch == roster->epoch) {
        return begin_sync(ledger, &view->plan);
    }
    return RK_STEP_NONE;
}

void rk_ledger_synced(rk_ledger *ledger, const rk_plan *plan) {
    RK_ASSERT(ledger->mode == RK_SYNCING);
    RK_ASSERT(ledger->held.done == plan->cut && ledger->held.checkpoint == plan->checkpoint);
    ledger->held.has_history = ledger->standing.has_history = true;
    ledger->mode = RK_LIVE;
}

void rk_ledger_add_entry(rk_ledger *ledger, rk_call_kind kind) {
    rk_holdings *held = &ledger->held;
    held->done++;
    if (!held->setup_ended) {
        held->setup_count = held->oldest_result = held->done;
        held->setup_ended = kind == RK_CALL_LOAD;
    }
}

void rk_ledger_add_checkpoint(rk_ledger *ledger, const rk_plan *plan, const rk_slot_set *owners) {
    rk_holdings *held = &ledger->held;
    RK_ASSERT(!held->has_history);
    held->done = held->checkpoint = held->oldest_result = plan->checkpoint;
    held->local_owners = *owners;
}

void rk_ledger_add_local(rk_ledger *ledger, uint32_t owner) {
    rk_holdings *held = &ledger->held;
    rk_slot_set_add(ledger->mode == RK_LIVE ? &held->staged_held : &held->local_held, owner);
}

void rk_ledger_begin(rk_ledger *ledger, rk_call_kind kind) {
    RK_ASSERT(ledger->mode == RK_LIVE && !ledger->in_flight);
    ledger->in_flight = true;
    ledger->held.staged = kind == RK_CALL_CHECKPOINT;
}

void rk_ledger_stage_owners(rk_ledger *ledger, const rk_slot_set *owners) {
    ledger->staged_owners = *owners;
    if (rk_slot_set_has(owners, (uint32_t)ledger->slot)) {
        rk_slot_set_add(&ledger->held.staged_held, (uint32_t)ledger->slot);
    }
}

void rk_ledger_complete(rk_ledger *ledger, rk_call_kind kind) {
    RK_ASSERT(ledger->mode == RK_LIVE && ledger->in_flight);
    ledger->in_flight = false;
    if (kind == RK_CALL_CHECKPOINT) {
        commit(ledger);
    } else if (kind == RK_CALL_FINALIZE) {
        ledger->standing.finalized = true;
    } else {
        rk_ledger_add_entry(ledger, kind);
    }
}

bool rk_ledger_evict(rk_ledger *ledger, uint64_t needed_from) {
    rk_holdings *held = &ledger->held;
    /* The newest stays, as another member may have been paused just short of it. */
    if (ledger->mode != RK_LIVE || held->oldest_result >= needed_from ||
        held->oldest_result + 1 >= held->done) {
        return false;
    }
    held->oldest_result++;
    return true;
}

void rk_ledger_link_broke(rk_ledger *ledger, uint32_t slot) {
    if (!ledger->standing.link_broken) {
        ledger->standing.link_broken = true;
        ledger->standing.broken_slot = slot;
    }
}

void rk_ledger_fail(rk_ledger *ledger, reknit_status failure, const char *reason) {
    if (ledger->standing.failure == REKNIT_OK) {
        ledger->standing.failure = failure;
        rk_text_copy(ledger->standing.reason, sizeof ledger->standing.reason, reason);
    }
}

void rk_ledger_trainer_came(rk_ledger *ledger, const char *environment) {
    ledger->standing.has_trainer = true;
    rk_text_copy(ledger->standing.environment, sizeof ledger->standing.environment, environment);
}

void rk_ledger_trainer_left(rk_ledger *ledger) {
    ledger->standing.has_trainer = false;
    ledger->trainer_loaded = false;
    ledger->trainer_position = 0;
}

/* The trainer is at the end of the journal. */
static rk_route route_live(const rk_ledger *ledger, rk_call_kind kind) {
    if (ledger->job_finished) {
        return kind == RK_CALL_FINALIZE ? RK_ROUTE_PASS : RK_ROUTE_TOO_LATE;
    }
    /* A call in flight may be a dead trainer's, which its successor waits for and is served. */
    bool free = ledger->mode == RK_LIVE && !ledger->in_flight;
    bool over = ledger->standing.finalized || ledger->standing.failure != REKNIT_OK;
    return free && !over ? RK_ROUTE_RUN : RK_ROUTE_WAIT;
}

static rk_route route_load(rk_ledger *ledger) {
    const rk_holdings *held = &ledger->held;
    if (held->staged) {
        return RK_ROUTE_WAIT; /* committing it would drop the results under the replay */
    }
    if (held->oldest_result > rk_holdings_resume(held)) {
        return RK_ROUTE_EVICTED;
    }
    ledger->trainer_loaded = true;
    ledger->trainer_position = rk_holdings_resume(held);
    return RK_ROUTE_LOAD;
}

static rk_route route_setup(rk_ledger *ledger, rk_call_kind kind, uint64_t match) {
    if (kind == RK_CALL_CHECKPOINT) {
        return RK_ROUTE_UNKNOWN;
    }
    if (kind == RK_CALL_LOAD && ledger->held.setup_ended) {
        return route_load(ledger);
    }
    if (match != RK_NO_POSITION) {
        ledger->trainer_position++;
        return RK_ROUTE_SERVE;
    }
    return ledger->held.setup_ended ? RK_ROUTE_UNKNOWN : route_live(ledger, kind);
}

rk_route rk_ledger_route(rk_ledger *ledger, rk_call_kind kind, uint64_t *position) {
    const rk_holdings *held = &ledger->held;
    RK_ASSERT(held->has_history);
    if (!ledger->trainer_loaded) {
        return route_setup(ledger, kind, *position);
    }
    *position = ledger->trainer_position;
    if (kind == RK_CALL_LOAD) {
        return RK_ROUTE_UNKNOWN;
    }
    if (*position == held->done) {
        return route_live(ledger, kind);
    }
    if (*position + 1 == held->checkpoint && kind == RK_CALL_CHECKPOINT) {
        ledger->trainer_position++;
        return RK_ROUTE_PASS;
    }
    if (*position < held->oldest_result) {
        return RK_ROUTE_EVICTED;
    }
    ledger->trainer_position++;
    return RK_ROUTE_SERVE;
}

bool rk_ledger_replaying(const rk_ledger *ledger) {
    return ledger->trainer_position < ledger->held.done;
}
