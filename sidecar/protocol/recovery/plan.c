#include "protocol/recovery/plan.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "protocol/placement.h"

typedef struct {
    const rk_roster *roster;
    const rk_journal_state *const *reports;
    const rk_journal_state *furthest;
    rk_plan *plan;
} planner;

void rk_plan_add(rk_plan *plan, rk_transfer transfer) {
    plan->transfers =
        rk_grow(plan->transfers, &plan->capacity, plan->transfer_count + 1, sizeof transfer);
    plan->transfers[plan->transfer_count++] = transfer;
}

void rk_plan_free(rk_plan *plan) {
    free(plan->transfers);
    *plan = (rk_plan){0};
}

void rk_plan_extract(rk_plan *to, const rk_plan *from, uint32_t seat) {
    to->epoch = from->epoch;
    to->amendment = from->amendment;
    to->checkpoint = from->checkpoint;
    to->cut = from->cut;
    to->active = from->active;
    to->know_progress = from->know_progress;
    to->from_disk = from->from_disk;
    to->boundary = from->boundary;
    to->retiring_lends = from->retiring_lends;
    to->transfer_count = 0;
    for (size_t i = 0; i < from->transfer_count; i++) {
        if (from->transfers[i].from == seat || from->transfers[i].to == seat) {
            rk_plan_add(to, from->transfers[i]);
        }
    }
}

/* NULL for an empty seat, a newcomer or an understudy. */
static const rk_journal_state *history_of(const planner *p, uint32_t seat) {
    return p->reports[seat] && p->reports[seat]->has_history ? p->reports[seat] : NULL;
}

/* The `turn`th choice of a sender to a slot. Its retiring member comes first, having nothing else
 * to do. The stride spreads a run of lost slots over the survivors, where "the next" would pick
 * one. */
static uint32_t sender_in_turn(const planner *p, uint32_t slot, uint32_t turn) {
    uint32_t slots = p->roster->slot_count;
    return turn == 0 ? slots + slot : (slot * 3 % slots + turn) % (2 * slots);
}

/* A member that is at the cut, and has kept the results from `position` on. */
static int find_donor(const planner *p, uint32_t slot, uint64_t position) {
    for (uint32_t turn = 0; turn <= rk_roster_seats(p->roster); turn++) {
        uint32_t seat = sender_in_turn(p, slot, turn);
        const rk_journal_state *held = history_of(p, seat);
        if (held && held->done == p->plan->cut && held->oldest_result <= position &&
            held->setup_count == p->furthest->setup_count) {
            return (int)seat;
        }
    }
    return RK_NO_SLOT;
}

static void add_entries(const planner *p, uint32_t from, uint32_t to, uint64_t first,
                        uint64_t end) {
    if (first < end) {
        rk_plan_add(p->plan, (rk_transfer){RK_TRANSFER_ENTRIES, from, to, first, end});
    }
}

/* Brings a slot up to the cut: a newcomer from nothing, an understudy from the end of set-up, a
 * survivor by one call at most, or by those of one vote. */
static bool plan_history(const planner *p, uint32_t to, rk_error *why) {
    const rk_journal_state *held = history_of(p, to);
    uint64_t done = p->reports[to] ? p->reports[to]->done : 0;
    if (held && held->diverged) {
        rk_error_set(why, "rank %" PRIu32 " cannot replay", to);
        return false;
    }
    if (held && (done == p->plan->cut || p->plan->checkpoint == p->plan->cut)) {
        return true; /* at most its staged checkpoint is left to commit */
    }
    uint64_t first_result = RK_MAX(done, rk_resume_position(p->furthest));
    int donor = find_donor(p, to, first_result);
    if (donor == RK_NO_SLOT) {
        rk_error_set(why,
                     "slot %" PRIu32 " cannot catch up, as the results since the last checkpoint "
                     "did not fit in memory",
                     to);
        return false;
    }
    uint32_t from = (uint32_t)donor;
    add_entries(p, from, to, done, p->furthest->setup_count);
    if (!held && p->plan->checkpoint > 0) {
        rk_plan_add(p->plan, (rk_transfer){RK_TRANSFER_SHARED, from, to, 0, 1});
    }
    add_entries(p, from, to, first_result, p->plan->cut);
    return true;
}

/* An understudy is assigned only once every member's set-up has ended. */
static void plan_understudy(const planner *p, uint32_t slot) {
    uint32_t seat = p->roster->slot_count + slot;
    if (p->reports[seat] && !p->roster->slots[seat].retiring) {
        add_entries(p, (uint32_t)find_donor(p, slot, UINT64_MAX), seat, p->reports[seat]->done,
                    p->furthest->setup_count);
    }
}

static bool holds_local(const planner *p, uint32_t seat, uint32_t owner) {
    const rk_journal_state *held = history_of(p, seat);
    if (!held) {
        return false;
    }
    if (held->checkpoint == p->plan->checkpoint) {
        return rk_slot_set_has(&held->local_held, owner);
    }
    return held->done + 1 == p->plan->checkpoint && rk_slot_set_has(&held->staged_held, owner);
}

/* Returns a local part to its owner, and makes its lost replicas again. False if nobody has it. */
static bool plan_local(const planner *p, uint32_t owner) {
    uint32_t seats = rk_roster_seats(p->roster);
    uint32_t step = 0;
    while (step < seats && !holds_local(p, (owner + step) % seats, owner)) {
        step++;
    }
    if (step == seats) {
        return false;
    }
    uint32_t wanted[RK_MAX_WORKERS];
    wanted[0] = owner;
    uint32_t count = 1 + rk_placement_holders(p->roster, owner, wanted + 1);
    for (uint32_t i = 0; i < count; i++) {
        if (!holds_local(p, wanted[i], owner)) {
            rk_plan_add(p->plan, (rk_transfer){RK_TRANSFER_LOCAL, (owner + step) % seats, wanted[i],
                                               owner, owner + 1});
        }
    }
    return true;
}

static bool plan_locals(const planner *p, rk_error *why) {
    for (uint32_t owner = 0; owner < p->roster->slot_count; owner++) {
        bool wanted =
            rk_slot_set_has(&p->furthest->local_owners, owner) && !p->roster->slots[owner].dropped;
        /* An elastic job's trainers must be able to do without, as after the slot was dropped. */
        if (wanted && !plan_local(p, owner) && !rk_roster_elastic(p->roster)) {
            rk_error_set(why,
                         "the local checkpoint of slot %" PRIu32 " was lost with every pod that "
                         "had a copy (the replicas setting is %" PRIu32 ")",
                         owner, p->roster->policy.replicas);
            return false;
        }
    }
    return true;
}

/* No call completes anywhere before it has begun everywhere. */
static bool is_within_one_call(const planner *p, uint32_t slot, rk_error *why) {
    const rk_journal_state *held = history_of(p, slot);
    if (!held) {
        return true;
    }
    bool has_checkpoint = held->checkpoint == p->plan->checkpoint ||
                          (held->staged && held->done + 1 == p->plan->checkpoint);
    if (RK_MAX(held->done + 1, held->voted_until) >= p->plan->cut && has_checkpoint) {
        return true;
    }
    rk_error_set(why,
                 "slot %" PRIu32 " reports call %" PRIu64 " while another reports %" PRIu64
                 ", which is a bug in Reknit",
                 slot, held->done, p->plan->cut);
    return false;
}

/* Who is active from a checkpoint on is settled by the first plan that lets a trainer past it. */
static rk_slot_set choose_active(const planner *p) {
    for (uint32_t slot = 0; slot < p->roster->slot_count; slot++) {
        const rk_journal_state *held = history_of(p, slot);
        if (held && held->done == p->plan->cut && !held->holding) {
            return held->active;
        }
    }
    return rk_roster_active(p->roster);
}

/* Only retiring members have the job's state, and the ring may have trained on without them. It has
 * not if one of their successors still waits for that state. */
static bool may_be_stale(const planner *p) {
    uint32_t slots = p->roster->slot_count;
    for (uint32_t slot = 0; slot < slots; slot++) {
        bool awaited =
            p->reports[slot] && p->reports[slot]->has_setup && history_of(p, slots + slot);
        if (history_of(p, slot) || awaited) {
            return false;
        }
    }
    return p->roster->rollback.epoch != p->roster->epoch;
}

static rk_plan_outcome plan_without_history(const rk_roster *roster, rk_plan *plan, rk_error *why) {
    if (!roster->rollback.from_disk || roster->rollback.epoch != roster->epoch) {
        rk_error_set(why, "every worker that had the job's state was lost");
        return RK_PLAN_LOST;
    }
    plan->from_disk = !rk_rollback_starts_over(&roster->rollback);
    plan->checkpoint = plan->cut = roster->rollback.to.position;
    plan->active = rk_roster_active(roster);
    plan->epoch = roster->epoch;
    return RK_PLAN_MADE;
}

/* False if the trainers must borrow the state, and none has it. A member that trains can catch up
 * with the cut, but a retiring one cannot. */
static bool plan_lenders(const planner *p, rk_error *why) {
    if (!p->plan->boundary) {
        return true;
    }
    for (uint32_t seat = 0; seat < rk_roster_seats(p->roster); seat++) {
        const rk_journal_state *held = history_of(p, seat);
        bool trains = seat < p->roster->slot_count;
        if (held && held->has_state && (trains || held->done == p->plan->cut)) {
            p->plan->retiring_lends = !trains;
            return true;
        }
    }
    rk_error_set(why, "every trainer that had the job's state has ended");
    return false;
}

/* A rollback ends every trainer, and with them what a boundary leaves out. */
static rk_plan_outcome plan_rollback(const planner *p) {
    if (!p->plan->boundary) {
        return RK_PLAN_ROLL_BACK;
    }
    p->plan->checkpoint = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(p->roster); seat++) {
        const rk_journal_state *held = history_of(p, seat);
        bool stays = seat < p->roster->slot_count;
        p->plan->checkpoint = RK_MAX(p->plan->checkpoint, held && stays ? held->image : 0);
    }
    return p->plan->checkpoint > 0 ? RK_PLAN_ROLL_BACK : RK_PLAN_LOST;
}

static bool is_further(const rk_journal_state *a, const rk_journal_state *b) {
    return a->done > b->done || (a->done == b->done && a->setup_count > b->setup_count);
}

/* No transfer adds to the set-up of a member that has a checkpoint, so a second set-up that a pause
 * has cut unevenly begins again. */
static bool needs_new_setup(const planner *p, rk_error *why) {
    for (uint32_t slot = 0; slot < p->roster->slot_count; slot++) {
        const rk_journal_state *held = history_of(p, slot);
        bool uneven =
            held && p->plan->checkpoint > 0 && held->setup_count != p->furthest->setup_count;
        if (uneven || (held && held->setup_differs)) {
            rk_error_set(why, "the set-up, which was being run again, was interrupted");
            return true;
        }
    }
    return false;
}

rk_plan_outcome rk_plan_make(const rk_roster *roster, const rk_journal_state *const *reports,
                             rk_plan *plan, rk_error *why) {
    planner p = {.roster = roster, .reports = reports, .plan = plan};
    *plan = (rk_plan){.transfers = plan->transfers, .capacity = plan->capacity};
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_journal_state *held = history_of(&p, seat);
        if (held && (!p.furthest || is_further(held, p.furthest))) {
            p.furthest = held;
        }
    }
    if (!p.furthest) {
        return plan_without_history(roster, plan, why);
    }
    plan->checkpoint = p.furthest->checkpoint;
    plan->cut = p.furthest->done;
    plan->active = choose_active(&p);
    plan->boundary = p.furthest->boundary;
    bool replayable = true;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        if (!is_within_one_call(&p, slot, why)) {
            return RK_PLAN_ABSURD;
        }
        if (reports[slot] && reports[slot]->knows_progress) {
            rk_slot_set_add(&plan->know_progress, slot);
        }
        replayable = replayable && (roster->slots[slot].dropped || plan_history(&p, slot, why));
    }
    if (!plan_locals(&p, why)) {
        return RK_PLAN_LOST;
    }
    plan->new_setup = needs_new_setup(&p, why);
    if (plan->new_setup) {
        return plan_rollback(&p);
    }
    if (may_be_stale(&p)) {
        rk_error_set(why, "every worker was lost but one that had handed over its slot");
        return plan_rollback(&p);
    }
    if (!replayable || !plan_lenders(&p, why)) {
        return plan_rollback(&p);
    }
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        plan_understudy(&p, slot);
    }
    plan->epoch = roster->epoch;
    return RK_PLAN_MADE;
}
