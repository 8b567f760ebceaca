#include "protocol/recovery/recovery.h"

#include "base/text.h"
#include "protocol/recovery/live_state.h"
#include "protocol/recovery/processes.h"

void rk_recovery_init(rk_recovery *recovery, uint64_t incarnation) {
    *recovery = (rk_recovery){
        .processes = 1, .slot = RK_NO_SLOT, .seat = RK_NO_SLOT, .status.incarnation = incarnation};
}

/* The leader needs these between pauses too, to know whom it cannot do without. */
static void report_local_parts(rk_recovery *recovery) {
    recovery->status.local_owners = recovery->held.local_owners;
    recovery->status.local_held = recovery->held.local_held;
    rk_slot_set_unite(&recovery->status.local_held, &recovery->held.staged_held);
}

static void unstage(rk_recovery *recovery) {
    recovery->held.staged = false;
    recovery->held.staged_held = (rk_slot_set){0};
    recovery->staged_owners = (rk_slot_set){0};
    recovery->staged_boundary = false;
    report_local_parts(recovery);
}

static void commit(rk_recovery *recovery) {
    rk_journal_state *held = &recovery->held;
    RK_ASSERT(held->staged);
    held->done++;
    held->checkpoint = held->oldest_result = held->done;
    held->local_owners = recovery->staged_owners;
    held->local_held = held->staged_held;
    held->boundary = recovery->staged_boundary;
    if (!held->boundary) {
        rk_recovery_drop_image(recovery);
    }
    recovery->status.saving = RK_UNSAVED;
    recovery->cannot_save_boundary = recovery->cannot_save_at_message = false;
    unstage(recovery);
}

/* Another member passed the barrier. Who was active there is for the plan to say. */
static bool commit_if_chosen(rk_recovery *recovery, uint64_t checkpoint) {
    if (!recovery->held.staged || checkpoint != recovery->held.done + 1) {
        return false;
    }
    commit(recovery);
    recovery->held.holding = true;
    return true;
}

/* What a newcomer was sent counts only once it has all of it, but for set-up that is final. */
static rk_journal_state without_partial_history(const rk_journal_state *held) {
    if (!held->has_setup) {
        return (rk_journal_state){0};
    }
    return (rk_journal_state){.has_setup = true,
                              .setup_ended = true,
                              .setup_count = held->setup_count,
                              .oldest_result = held->setup_count,
                              .done = held->setup_count};
}

/* A rollback goes to an older checkpoint than the newest only if that one has an image. A member
 * without it gets the checkpoint from one that has, as a newcomer would. */
static void return_to_image(rk_recovery *recovery, uint64_t position) {
    rk_journal_state *held = &recovery->held;
    if (held->image == position) {
        held->checkpoint = position;
        held->local_owners = recovery->image_owners;
        held->local_held = recovery->image_held;
    } else {
        held->has_setup = held->setup_ended;
        *held = without_partial_history(held);
    }
}

static void drop_setup(rk_journal_state *held) {
    held->setup_count = 0;
    held->has_setup = held->setup_ended = false;
    if (!held->has_history) {
        *held = (rk_journal_state){0};
    }
}

static rk_recovery_step roll_back(rk_recovery *recovery, const rk_rollback *rollback) {
    rk_journal_state *held = &recovery->held;
    if (!rollback->from_disk && commit_if_chosen(recovery, rollback->to.position)) {
        return RK_STEP_COMMIT;
    }
    unstage(recovery);
    if (rollback->from_disk) {
        *held = (rk_journal_state){0};
    } else if (held->has_history && held->checkpoint != rollback->to.position) {
        return_to_image(recovery, rollback->to.position);
    }
    if (rollback->new_setup) {
        drop_setup(held);
    }
    if (held->has_history) {
        held->done = held->oldest_result = rk_resume_position(held);
        held->holding = true;
    }
    held->diverged = held->setup_differs = recovery->status.diverged = false;
    recovery->status.refuses_checkpoint = false;
    recovery->status.saving = RK_UNSAVED;
    recovery->generation = rollback->generation;
    recovery->in_flight = recovery->cannot_save_boundary = recovery->cannot_save_at_message = false;
    return RK_STEP_ROLL_BACK;
}

static void take_seat(rk_recovery *recovery, const rk_roster *roster, int seat) {
    recovery->workers = roster->slot_count;
    recovery->seat = seat;
    recovery->slot = seat % (int)roster->slot_count;
    if (seat == recovery->slot) {
        recovery->role = RK_ROLE_ACTIVE;
    } else {
        recovery->role = roster->slots[seat].retiring ? RK_ROLE_RETIRING : RK_ROLE_UNDERSTUDY;
    }
    recovery->generation = roster->rollback.generation;
    recovery->contributors = rk_roster_active(roster);
}

/* From here on nothing of an older epoch completes, so the report stays true. */
static void pause_for(rk_recovery *recovery, const rk_roster *roster, int seat) {
    rk_journal_state *held = &recovery->held;
    if (!held->has_history) {
        *held = without_partial_history(held);
        recovery->status.diverged =
            false; /* its trainer will find it again, once it has a history */
    }
    /* The first ring's members hold all of a history that is still empty. */
    if (recovery->status.epoch == 0 && roster->slots[seat].since_epoch == 1) {
        held->has_history = !roster->rollback.from_disk && roster->rollback.epoch <= 1;
    }
    take_seat(recovery, roster, seat);
    recovery->mode = RK_PAUSED;
    recovery->in_flight = false;
    recovery->status.has_history = held->has_history;
    recovery->status.setup_ended = held->setup_ended;
    recovery->status.epoch = roster->epoch;
    recovery->status.amendment = roster->amendment;
    recovery->status.setup_count = held->setup_count;
    recovery->status.report = *held;
    recovery->status.has_state = recovery->status.report.has_state =
        rk_recovery_has_state(recovery);
    recovery->status.found_no_lender = false;
    recovery->status.link_broken = false;
}

static void take_hints(rk_recovery *recovery, const rk_view *view) {
    recovery->hints = view->hints.epoch == view->roster.epoch ? view->hints : (rk_leader_hints){0};
    recovery->saved_as_hinted &= recovery->hints.save;
}

rk_recovery_step rk_recovery_follow(rk_recovery *recovery, const rk_view *view) {
    if (view->incarnation != recovery->status.incarnation) {
        uint32_t processes = recovery->processes;
        rk_recovery_init(recovery, view->incarnation);
        recovery->processes = processes;
        return RK_STEP_FORGET;
    }
    const rk_roster *roster = &view->roster;
    recovery->job_finished = roster->phase == RK_PHASE_FINISHED;
    take_hints(recovery, view);
    int seat = rk_roster_find(roster, view->incarnation);
    if (seat == RK_NO_SLOT || rk_roster_ended(roster)) {
        return RK_STEP_NONE;
    }
    if (recovery->mode != RK_WAITING && recovery->generation != roster->rollback.generation) {
        return roll_back(recovery, &roster->rollback);
    }
    if (roster->epoch != recovery->status.epoch) {
        pause_for(recovery, roster, seat);
        return RK_STEP_PAUSE;
    }
    if (roster->amendment != recovery->status.amendment) {
        recovery->status.amendment = roster->amendment;
        /* The caller tells it again of a link that is still broken. */
        recovery->status.link_broken &= recovery->status.broken_seat < roster->slot_count;
        return RK_STEP_AMEND;
    }
    /* A ring with an empty slot gets no plan, and may have to save its checkpoint all the same. */
    if (recovery->mode == RK_PAUSED && recovery->role == RK_ROLE_ACTIVE &&
        commit_if_chosen(recovery, recovery->hints.rescue.checkpoint)) {
        return RK_STEP_COMMIT;
    }
    if (!rk_plan_is_for(&view->plan, roster) ||
        (recovery->mode != RK_PAUSED && recovery->planned_amendment == roster->amendment)) {
        return RK_STEP_NONE;
    }
    recovery->planned_amendment = roster->amendment;
    if (recovery->mode != RK_PAUSED) {
        return RK_STEP_SEND;
    }
    if (commit_if_chosen(recovery, view->plan.checkpoint)) {
        return RK_STEP_COMMIT;
    }
    unstage(recovery);
    recovery->mode = RK_SYNCING;
    return RK_STEP_SYNC;
}

void rk_recovery_synced(rk_recovery *recovery, const rk_plan *plan) {
    rk_journal_state *held = &recovery->held;
    RK_ASSERT(recovery->mode == RK_SYNCING);
    if (recovery->role == RK_ROLE_ACTIVE) {
        RK_ASSERT(held->done == plan->cut && held->checkpoint == plan->checkpoint);
        held->has_history = recovery->status.has_history = true;
        held->active = plan->active;
        held->holding = false;
        recovery->status.has_local = rk_slot_set_has(&held->local_held, (uint32_t)recovery->slot);
    } else if (recovery->role == RK_ROLE_UNDERSTUDY) {
        held->has_setup = held->setup_ended;
    }
    recovery->retiring_lends = plan->retiring_lends;
    recovery->status.has_state = rk_recovery_has_state(recovery);
    report_local_parts(recovery);
    recovery->status.synced_epoch = plan->epoch;
    recovery->mode = RK_LIVE;
}

bool rk_recovery_needs_inherited(const rk_recovery *recovery, const rk_view *view) {
    return view->roster.rollback.inherited.position > 0 && view->plan.checkpoint == 0 &&
           recovery->role == RK_ROLE_ACTIVE && !recovery->held.has_history;
}

void rk_recovery_add_entry(rk_recovery *recovery, rk_call_kind kind) {
    rk_journal_state *held = &recovery->held;
    if (held->setup_ended) {
        held->done++;
    } else {
        held->setup_count++;
        held->done = held->oldest_result = rk_resume_position(held);
        held->setup_ended = recovery->status.setup_ended = kind == RK_CALL_LOAD;
        held->holding = held->setup_ended;
        recovery->status.setup_count = held->setup_ended ? held->setup_count : 0;
    }
}

void rk_recovery_add_checkpoint(rk_recovery *recovery, const rk_plan *plan,
                                const rk_slot_set *owners) {
    rk_journal_state *held = &recovery->held;
    RK_ASSERT(!held->has_history);
    held->boundary = plan->boundary;
    held->checkpoint = plan->checkpoint;
    held->done = held->oldest_result = rk_resume_position(held);
    held->local_owners = *owners;
}

void rk_recovery_add_local(rk_recovery *recovery, uint32_t owner) {
    rk_journal_state *held = &recovery->held;
    rk_slot_set_add(recovery->mode == RK_LIVE ? &held->staged_held : &held->local_held, owner);
    report_local_parts(recovery);
}

void rk_recovery_begin(rk_recovery *recovery, rk_call_kind kind) {
    RK_ASSERT(recovery->mode == RK_LIVE && !recovery->in_flight);
    recovery->in_flight = true;
    recovery->held.staged = kind == RK_CALL_CHECKPOINT;
    /* Those who load such an image cannot lend, so no rollback may count on a few that have it. */
    if (recovery->cursors[0].repeats_saved_step) {
        rk_recovery_drop_image(recovery);
        recovery->status.has_state = rk_recovery_has_state(recovery);
    }
}

void rk_recovery_offer_calls(rk_recovery *recovery, uint32_t count) {
    recovery->held.voted_until = RK_MAX(recovery->held.voted_until, recovery->held.done + count);
}

void rk_recovery_stage_boundary(rk_recovery *recovery) {
    RK_ASSERT(recovery->held.staged);
    recovery->staged_boundary = true;
}

void rk_recovery_stage_owners(rk_recovery *recovery, const rk_slot_set *owners) {
    recovery->staged_owners = *owners;
    if (rk_slot_set_has(owners, (uint32_t)recovery->slot)) {
        rk_slot_set_add(&recovery->held.staged_held, (uint32_t)recovery->slot);
    }
    report_local_parts(recovery);
}

uint8_t rk_recovery_flags(const rk_recovery *recovery, rk_call_kind kind) {
    const rk_leader_hints *hints = &recovery->hints;
    if (!recovery->held.setup_ended) {
        return 0;
    }
    bool save = hints->save && (hints->hold || !recovery->saved_as_hinted);
    if (kind == RK_CALL_CHECKPOINT) {
        return (uint8_t)((hints->hold ? RK_FLAG_HOLD : 0) | (save ? RK_FLAG_SAVE : 0));
    }
    /* Trainers learn that the ring has shrunk at a checkpoint. */
    bool shrunk = !rk_slot_set_equal(&recovery->contributors, &recovery->held.active);
    return hints->hold || save || shrunk ? RK_FLAG_CHECKPOINT_DUE : 0;
}

static void complete_checkpoint(rk_recovery *recovery, uint8_t flags) {
    commit(recovery);
    if (flags & RK_FLAG_SAVE) {
        recovery->saved_as_hinted |= recovery->hints.save;
        recovery->rescued = (rk_rescued){recovery->held.checkpoint, recovery->status.epoch, true};
    }
    recovery->status.has_local =
        rk_slot_set_has(&recovery->held.local_held, (uint32_t)recovery->slot);
    if (flags & RK_FLAG_HOLD) {
        recovery->held.holding = true;
        recovery->status.held_epoch = recovery->status.epoch;
        recovery->status.saving = flags & RK_FLAG_SAVE ? RK_SAVING : RK_UNSAVED;
    }
}

void rk_recovery_complete(rk_recovery *recovery, rk_call_kind kind, uint8_t flags) {
    RK_ASSERT(recovery->mode == RK_LIVE && recovery->in_flight);
    recovery->in_flight = false;
    if (kind == RK_CALL_CHECKPOINT) {
        complete_checkpoint(recovery, flags);
        recovery->held.active = recovery->contributors;
    } else if (kind == RK_CALL_FINALIZE) {
        recovery->status.finalized = true;
    } else {
        rk_recovery_add_entry(recovery, kind);
    }
    if (kind == RK_CALL_LOAD) {
        recovery->held.active = recovery->contributors;
        recovery->held.holding = false;
        for (uint32_t local = 0; local < recovery->processes; local++) {
            recovery->cursors[local].ran_setup = recovery->cursors[local].in_load;
        }
    }
    recovery->status.has_state = rk_recovery_has_state(recovery);
}

void rk_recovery_saved(rk_recovery *recovery, uint64_t checkpoint, bool written) {
    if (recovery->status.saving == RK_SAVING && checkpoint == recovery->held.checkpoint) {
        recovery->status.saving = written ? RK_SAVED : RK_UNSAVED;
    }
}

bool rk_recovery_evict(rk_recovery *recovery, uint64_t needed_from) {
    rk_journal_state *held = &recovery->held;
    /* The newest stays, as another member may have been paused just short of it. */
    if (recovery->mode != RK_LIVE || held->oldest_result >= needed_from ||
        held->oldest_result + 1 >= held->done) {
        return false;
    }
    held->oldest_result++;
    return true;
}

void rk_recovery_link_broke(rk_recovery *recovery, uint32_t seat) {
    if (!recovery->status.link_broken) {
        recovery->status.link_broken = true;
        recovery->status.broken_seat = seat;
    }
}

void rk_recovery_fail(rk_recovery *recovery, reknit_status failure, const char *reason) {
    if (recovery->status.failure == REKNIT_OK) {
        recovery->status.failure = failure;
        rk_text_copy(recovery->status.reason, sizeof recovery->status.reason, reason);
    }
}

void rk_recovery_fail_after_finalize(rk_recovery *recovery, const char *reason) {
    rk_recovery_fail(recovery, REKNIT_FAILED, reason);
    recovery->status.failed_after_finalize = true;
}

void rk_recovery_diverge(rk_recovery *recovery, const char *reason) {
    if (!recovery->held.diverged && recovery->status.failure == REKNIT_OK) {
        recovery->held.diverged = recovery->status.diverged = true;
        rk_text_copy(recovery->status.reason, sizeof recovery->status.reason, reason);
    }
}

void rk_recovery_refuse_checkpoint(rk_recovery *recovery, const char *reason) {
    recovery->status.refuses_checkpoint |= !recovery->held.diverged;
    rk_recovery_diverge(recovery, reason);
}

bool rk_recovery_setup_differs(rk_recovery *recovery, const char *reason) {
    if (recovery->role != RK_ROLE_ACTIVE || !recovery->held.has_history) {
        return false;
    }
    rk_recovery_diverge(recovery, reason);
    recovery->held.setup_differs = recovery->held.diverged;
    return true;
}

bool rk_recovery_can_serve(const rk_recovery *recovery) {
    const rk_journal_state *held = &recovery->held;
    return recovery->role != RK_ROLE_RETIRING && (held->has_history || held->has_setup);
}

bool rk_recovery_keeps_trainer(const rk_recovery *recovery) {
    return recovery->role != RK_ROLE_RETIRING || recovery->held.boundary;
}

/* The trainer is at the end of the journal. */
static rk_route route_live(const rk_recovery *recovery, rk_call_kind kind) {
    if (recovery->job_finished) {
        return kind == RK_CALL_FINALIZE ? RK_ROUTE_PASS : RK_ROUTE_TOO_LATE;
    }
    /* A call in flight may be a dead trainer's, which its successor waits for and is served. */
    bool free =
        recovery->mode == RK_LIVE && recovery->role == RK_ROLE_ACTIVE && !recovery->in_flight;
    bool over = recovery->status.finalized || recovery->status.failure != REKNIT_OK;
    return free && !over ? RK_ROUTE_RUN : RK_ROUTE_WAIT;
}

static rk_route route_load(rk_recovery *recovery, rk_cursor *cursor) {
    const rk_journal_state *held = &recovery->held;
    cursor->in_load = true;
    rk_processes_sum_up(recovery);
    if (!held->has_history || held->holding) {
        return RK_ROUTE_WAIT;
    }
    if (held->staged) {
        return RK_ROUTE_WAIT; /* committing it would drop the results under the replay */
    }
    /* The lenders must stay in one call while this trainer borrows, and only then can no call
     * complete without it. */
    if (held->boundary && (recovery->mode != RK_LIVE || recovery->in_flight)) {
        return RK_ROUTE_WAIT;
    }
    if (held->oldest_result > rk_resume_position(held)) {
        return RK_ROUTE_EVICTED;
    }
    cursor->loaded = true;
    cursor->position = rk_resume_position(held);
    return RK_ROUTE_LOAD;
}

static rk_route route_setup(rk_recovery *recovery, rk_cursor *cursor, rk_call_kind kind,
                            uint64_t match) {
    if (kind == RK_CALL_CHECKPOINT) {
        return RK_ROUTE_UNKNOWN;
    }
    if (kind == RK_CALL_LOAD && recovery->held.setup_ended) {
        return route_load(recovery, cursor);
    }
    if (match != RK_NO_POSITION) {
        cursor->position++;
        return RK_ROUTE_SERVE;
    }
    return recovery->held.setup_ended ? RK_ROUTE_UNKNOWN : route_live(recovery, kind);
}

static rk_route route(rk_recovery *recovery, rk_cursor *cursor, rk_call_kind kind,
                      uint64_t *position) {
    const rk_journal_state *held = &recovery->held;
    if (held->diverged) {
        return RK_ROUTE_WAIT;
    }
    if (!cursor->loaded) {
        return route_setup(recovery, cursor, kind, *position);
    }
    *position = cursor->position;
    if (kind == RK_CALL_LOAD) {
        return RK_ROUTE_UNKNOWN;
    }
    if (*position == held->done) {
        if (!cursor->repeats_saved_step) {
            cursor->waited_at = *position;
            recovery->status.has_state = true;
        }
        return route_live(recovery, kind);
    }
    if (*position + 1 == held->checkpoint && kind == RK_CALL_CHECKPOINT) {
        /* A trainer lends only from inside the call that the others wait in, so a retiring one
         * goes on to that call. */
        bool goes_on = !held->holding || (recovery->role == RK_ROLE_RETIRING &&
                                          recovery->mode == RK_LIVE && recovery->retiring_lends);
        cursor->position += goes_on;
        return goes_on ? RK_ROUTE_PASS : RK_ROUTE_WAIT;
    }
    if (*position < held->oldest_result) {
        return RK_ROUTE_EVICTED;
    }
    cursor->position++;
    return RK_ROUTE_SERVE;
}

rk_route rk_recovery_route(rk_recovery *recovery, uint32_t local, rk_call_kind kind,
                           uint64_t *position) {
    RK_ASSERT(recovery->held.has_history || recovery->held.has_setup);
    rk_route way = route(recovery, &recovery->cursors[local], kind, position);
    return way == RK_ROUTE_WAIT && recovery->job_finished ? RK_ROUTE_TOO_LATE : way;
}

bool rk_recovery_replaying(const rk_recovery *recovery, uint32_t local) {
    return recovery->cursors[local].position < recovery->held.done || !recovery->held.has_history;
}
