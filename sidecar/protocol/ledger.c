#include "protocol/ledger.h"

#include "base/text.h"

void rk_ledger_init(rk_ledger *ledger, uint64_t incarnation) {
    *ledger =
        (rk_ledger){.slot = RK_NO_SLOT, .seat = RK_NO_SLOT, .standing.incarnation = incarnation};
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
    ledger->standing.saving = RK_UNSAVED;
    unstage(ledger);
}

/* Another member passed the barrier. Who was active there is for the plan to say. */
static bool commit_if_chosen(rk_ledger *ledger, uint64_t checkpoint) {
    if (!ledger->held.staged || checkpoint != ledger->held.done + 1) {
        return false;
    }
    commit(ledger);
    ledger->held.holding = true;
    return true;
}

static rk_ledger_step roll_back(rk_ledger *ledger, const rk_rollback *rollback) {
    rk_holdings *held = &ledger->held;
    if (!rollback->from_disk && commit_if_chosen(ledger, rollback->to.position)) {
        return RK_STEP_COMMIT;
    }
    unstage(ledger);
    if (rollback->from_disk) {
        *held = (rk_holdings){0};
    } else if (held->has_history) {
        held->done = held->oldest_result = rk_holdings_resume(held);
        held->holding = true;
    }
    held->diverged = ledger->standing.diverged = false;
    ledger->standing.saving = RK_UNSAVED;
    ledger->generation = rollback->generation;
    ledger->in_flight = false;
    return RK_STEP_ROLL_BACK;
}

/* What a newcomer was sent counts only once it has all of it, but for set-up that is final. */
static rk_holdings without_partial_history(const rk_holdings *held) {
    if (!held->has_setup) {
        return (rk_holdings){0};
    }
    return (rk_holdings){.has_setup = true,
                         .setup_ended = true,
                         .setup_count = held->setup_count,
                         .oldest_result = held->setup_count,
                         .done = held->setup_count};
}

static void take_seat(rk_ledger *ledger, const rk_roster *roster, int seat) {
    ledger->seat = seat;
    ledger->slot = seat % (int)roster->slot_count;
    if (seat == ledger->slot) {
        ledger->role = RK_ROLE_ACTIVE;
    } else {
        ledger->role = roster->slots[seat].retiring ? RK_ROLE_RETIRING : RK_ROLE_UNDERSTUDY;
    }
    ledger->generation = roster->rollback.generation;
    ledger->contributors = rk_roster_active(roster);
}

/* From here on nothing of an older epoch completes, so the report stays true. */
static void pause_for(rk_ledger *ledger, const rk_roster *roster, int seat) {
    rk_holdings *held = &ledger->held;
    if (!held->has_history) {
        *held = without_partial_history(held);
    }
    /* The first ring's members hold all of a history that is still empty. */
    if (ledger->standing.epoch == 0 && roster->slots[seat].since_epoch == 1) {
        held->has_history = !roster->rollback.from_disk && roster->rollback.epoch <= 1;
    }
    take_seat(ledger, roster, seat);
    ledger->mode = RK_PAUSED;
    ledger->in_flight = false;
    ledger->standing.has_history = held->has_history;
    ledger->standing.setup_ended = held->setup_ended;
    ledger->standing.epoch = roster->epoch;
    ledger->standing.report = *held;
    ledger->standing.link_broken = false;
}

static void take_advice(rk_ledger *ledger, const rk_view *view) {
    ledger->advice = view->advice.epoch == view->roster.epoch ? view->advice : (rk_advice){0};
    ledger->saved_as_advised &= ledger->advice.save;
}

rk_ledger_step rk_ledger_follow(rk_ledger *ledger, const rk_view *view) {
    if (view->incarnation != ledger->standing.incarnation) {
        rk_ledger_init(ledger, view->incarnation);
        return RK_STEP_FORGET;
    }
    const rk_roster *roster = &view->roster;
    ledger->job_finished = roster->phase == RK_PHASE_FINISHED;
    take_advice(ledger, view);
    int seat = rk_roster_find(roster, view->incarnation);
    if (seat == RK_NO_SLOT || rk_roster_ended(roster)) {
        return RK_STEP_NONE;
    }
    if (ledger->mode != RK_WAITING && ledger->generation != roster->rollback.generation) {
        return roll_back(ledger, &roster->rollback);
    }
    if (roster->epoch != ledger->standing.epoch) {
        pause_for(ledger, roster, seat);
        return RK_STEP_PAUSE;
    }
    if (ledger->mode != RK_PAUSED || view->plan.epoch != roster->epoch) {
        return RK_STEP_NONE;
    }
    if (commit_if_chosen(ledger, view->plan.checkpoint)) {
        return RK_STEP_COMMIT;
    }
    unstage(ledger);
    ledger->mode = RK_SYNCING;
    return RK_STEP_SYNC;
}

void rk_ledger_synced(rk_ledger *ledger, const rk_plan *plan) {
    rk_holdings *held = &ledger->held;
    RK_ASSERT(ledger->mode == RK_SYNCING);
    if (ledger->role == RK_ROLE_ACTIVE) {
        RK_ASSERT(held->done == plan->cut && held->checkpoint == plan->checkpoint);
        held->has_history = ledger->standing.has_history = true;
        held->active = plan->active;
        held->holding = false;
        ledger->standing.has_local = rk_slot_set_has(&held->local_held, (uint32_t)ledger->slot);
    } else if (ledger->role == RK_ROLE_UNDERSTUDY) {
        held->has_setup = held->setup_ended;
    }
    ledger->standing.synced_epoch = plan->epoch;
    ledger->mode = RK_LIVE;
}

void rk_ledger_add_entry(rk_ledger *ledger, rk_call_kind kind) {
    rk_holdings *held = &ledger->held;
    held->done++;
    if (!held->setup_ended) {
        held->setup_count = held->oldest_result = held->done;
        held->setup_ended = ledger->standing.setup_ended = kind == RK_CALL_LOAD;
        held->holding = held->setup_ended;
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

uint8_t rk_ledger_vote(const rk_ledger *ledger, rk_call_kind kind) {
    const rk_advice *advice = &ledger->advice;
    if (!ledger->trainer_loaded) {
        return 0;
    }
    bool save = advice->save && (advice->hold || !ledger->saved_as_advised);
    if (kind == RK_CALL_CHECKPOINT) {
        return (uint8_t)((advice->hold ? RK_FLAG_HOLD : 0) | (save ? RK_FLAG_SAVE : 0));
    }
    /* Trainers learn that the ring has shrunk at a checkpoint. */
    bool shrunk = !rk_slot_set_equal(&ledger->contributors, &ledger->held.active);
    return advice->hold || save || shrunk ? RK_FLAG_CHECKPOINT_DUE : 0;
}

static void complete_checkpoint(rk_ledger *ledger, uint8_t flags) {
    commit(ledger);
    ledger->saved_as_advised |= ledger->advice.save && (flags & RK_FLAG_SAVE);
    ledger->standing.has_local = rk_slot_set_has(&ledger->held.local_held, (uint32_t)ledger->slot);
    if (flags & RK_FLAG_HOLD) {
        ledger->held.holding = true;
        ledger->standing.held_epoch = ledger->standing.epoch;
        ledger->standing.saving = flags & RK_FLAG_SAVE ? RK_SAVING : RK_UNSAVED;
    }
}

void rk_ledger_complete(rk_ledger *ledger, rk_call_kind kind, uint8_t flags) {
    RK_ASSERT(ledger->mode == RK_LIVE && ledger->in_flight);
    ledger->in_flight = false;
    if (kind == RK_CALL_CHECKPOINT) {
        complete_checkpoint(ledger, flags);
        ledger->held.active = ledger->contributors;
    } else if (kind == RK_CALL_FINALIZE) {
        ledger->standing.finalized = true;
    } else {
        rk_ledger_add_entry(ledger, kind);
    }
    if (kind == RK_CALL_LOAD) {
        ledger->held.active = ledger->contributors;
        ledger->held.holding = false;
    }
}

void rk_ledger_saved(rk_ledger *ledger, uint64_t checkpoint, bool written) {
    if (ledger->standing.saving == RK_SAVING && checkpoint == ledger->held.checkpoint) {
        ledger->standing.saving = written ? RK_SAVED : RK_UNSAVED;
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

void rk_ledger_link_broke(rk_ledger *ledger, uint32_t seat) {
    if (!ledger->standing.link_broken) {
        ledger->standing.link_broken = true;
        ledger->standing.broken_seat = seat;
    }
}

void rk_ledger_fail(rk_ledger *ledger, reknit_status failure, const char *reason) {
    if (ledger->standing.failure == REKNIT_OK) {
        ledger->standing.failure = failure;
        rk_text_copy(ledger->standing.reason, sizeof ledger->standing.reason, reason);
    }
}

void rk_ledger_diverge(rk_ledger *ledger, const char *reason) {
    if (!ledger->held.diverged && ledger->standing.failure == REKNIT_OK) {
        ledger->held.diverged = ledger->standing.diverged = true;
        rk_text_copy(ledger->standing.reason, sizeof ledger->standing.reason, reason);
    }
}

bool rk_ledger_can_serve(const rk_ledger *ledger) {
    const rk_holdings *held = &ledger->held;
    return ledger->role != RK_ROLE_RETIRING && (held->has_history || held->has_setup);
}

void rk_ledger_trainer_came(rk_ledger *ledger, const char *environment) {
    ledger->standing.has_trainer = true;
    rk_text_copy(ledger->standing.environment, sizeof ledger->standing.environment, environment);
}

void rk_ledger_trainer_left(rk_ledger *ledger) {
    ledger->standing.has_trainer = ledger->standing.ready = false;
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
    ledger->standing.ready = ledger->role == RK_ROLE_UNDERSTUDY;
    if (!held->has_history || held->holding) {
        return RK_ROUTE_WAIT;
    }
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

static rk_route route(rk_ledger *ledger, rk_call_kind kind, uint64_t *position) {
    const rk_holdings *held = &ledger->held;
    if (held->diverged) {
        return RK_ROUTE_WAIT;
    }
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
        ledger->trainer_position += !held->holding;
        return held->holding ? RK_ROUTE_WAIT : RK_ROUTE_PASS;
    }
    if (*position < held->oldest_result) {
        return RK_ROUTE_EVICTED;
    }
    ledger->trainer_position++;
    return RK_ROUTE_SERVE;
}

rk_route rk_ledger_route(rk_ledger *ledger, rk_call_kind kind, uint64_t *position) {
    RK_ASSERT(rk_ledger_can_serve(ledger));
    rk_route way = route(ledger, kind, position);
    return way == RK_ROUTE_WAIT && ledger->job_finished ? RK_ROUTE_TOO_LATE : way;
}

bool rk_ledger_replaying(const rk_ledger *ledger) {
    return ledger->trainer_position < ledger->held.done || !ledger->held.has_history;
}
