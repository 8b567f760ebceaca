#include "protocol/plan.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "protocol/placement.h"

typedef struct {
    const rk_roster *roster;
    const rk_holdings *const *reports;
    const rk_holdings *furthest;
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

void rk_plan_extract(rk_plan *to, const rk_plan *from, uint32_t slot) {
    to->epoch = from->epoch;
    to->checkpoint = from->checkpoint;
    to->cut = from->cut;
    to->transfer_count = 0;
    for (size_t i = 0; i < from->transfer_count; i++) {
        if (from->transfers[i].from == slot || from->transfers[i].to == slot) {
            rk_plan_add(to, from->transfers[i]);
        }
    }
}

/* NULL for an empty slot or a newcomer. */
static const rk_holdings *history_of(const planner *p, uint32_t slot) {
    return p->reports[slot] && p->reports[slot]->has_history ? p->reports[slot] : NULL;
}

/* The `turn`th choice of a sender to `to`. The stride spreads a run of lost slots over the
 * survivors, where "the next one" would put them all on one. */
static uint32_t sender_in_turn(const planner *p, uint32_t to, uint32_t turn) {
    return (to * 3 + 1 + turn) % p->roster->slot_count;
}

/* A member that is at the cut, and has kept the results from `position` on. */
static int find_donor(const planner *p, uint32_t to, uint64_t position) {
    for (uint32_t turn = 0; turn < p->roster->slot_count; turn++) {
        uint32_t slot = sender_in_turn(p, to, turn);
        const rk_holdings *held = history_of(p, slot);
        if (held && held->done == p->plan->cut && held->oldest_result <= position) {
            return (int)slot;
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

/* Brings a slot up to the cut: a newcomer from nothing, a survivor by one call at most. */
static reknit_status plan_history(const planner *p, uint32_t to, rk_error *error) {
    const rk_holdings *held = history_of(p, to);
    uint64_t done = held ? held->done : 0;
    if (done == p->plan->cut || (held && p->plan->checkpoint == p->plan->cut)) {
        return REKNIT_OK; /* at most its staged checkpoint is left to commit */
    }
    uint64_t first_result = RK_MAX(done, rk_holdings_resume(p->furthest));
    int donor = find_donor(p, to, first_result);
    if (donor == RK_NO_SLOT) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "slot %" PRIu32 " cannot catch up: the results since the last checkpoint "
                       "did not fit in memory. Checkpoint more often, or raise the memory setting",
                       to);
    }
    uint32_t from = (uint32_t)donor;
    add_entries(p, from, to, done, p->furthest->setup_count);
    if (!held && p->plan->checkpoint > 0) {
        rk_plan_add(p->plan, (rk_transfer){RK_TRANSFER_SHARED, from, to, 0, 1});
    }
    add_entries(p, from, to, first_result, p->plan->cut);
    return REKNIT_OK;
}

static bool holds_local(const planner *p, uint32_t slot, uint32_t owner) {
    const rk_holdings *held = history_of(p, slot);
    if (!held) {
        return false;
    }
    bool committed = held->checkpoint == p->plan->checkpoint;
    return rk_slot_set_has(committed ? &held->local_held : &held->staged_held, owner);
}

/* Returns a local part to its owner, and makes its lost replicas again. */
static reknit_status plan_local(const planner *p, uint32_t owner, rk_error *error) {
    uint32_t slots = p->roster->slot_count;
    uint32_t step = 0;
    while (step < slots && !holds_local(p, (owner + step) % slots, owner)) {
        step++;
    }
    if (step == slots) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "the local checkpoint of slot %" PRIu32 " was lost with every pod that had "
                       "a copy (the replicas setting is %" PRIu32 ")",
                       owner, p->roster->replicas);
    }
    uint32_t wanted[RK_MAX_WORKERS];
    wanted[0] = owner;
    uint32_t count = 1 + rk_placement_holders(p->roster, owner, wanted + 1);
    for (uint32_t i = 0; i < count; i++) {
        if (!holds_local(p, wanted[i], owner)) {
            rk_plan_add(p->plan, (rk_transfer){RK_TRANSFER_LOCAL, (owner + step) % slots, wanted[i],
                                               owner, owner + 1});
        }
    }
    return REKNIT_OK;
}

/* No call completes anywhere before it has begun everywhere. */
static reknit_status check_within_one_call(const planner *p, uint32_t slot, rk_error *error) {
    const rk_holdings *held = history_of(p, slot);
    if (!held) {
        return REKNIT_OK;
    }
    bool has_checkpoint = held->checkpoint == p->plan->checkpoint ||
                          (held->staged && held->done + 1 == p->plan->checkpoint);
    if (held->done + 1 < p->plan->cut || !has_checkpoint) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "slot %" PRIu32 " reports call %" PRIu64 " while another reports %" PRIu64
                       ", which is a bug in Reknit",
                       slot, held->done, p->plan->cut);
    }
    return REKNIT_OK;
}

reknit_status rk_plan_make(const rk_roster *roster, const rk_holdings *const *reports,
                           rk_plan *plan, rk_error *error) {
    planner p = {.roster = roster, .reports = reports, .plan = plan};
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_holdings *held = history_of(&p, slot);
        if (held && (!p.furthest || held->done > p.furthest->done)) {
            p.furthest = held;
        }
    }
    plan->epoch = 0;
    if (!p.furthest) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "every worker that had the job's state was lost, so nothing is left to "
                       "recover from");
    }
    plan->checkpoint = p.furthest->checkpoint;
    plan->cut = p.furthest->done;
    plan->transfer_count = 0;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        RK_TRY(check_within_one_call(&p, slot, error));
        RK_TRY(plan_history(&p, slot, error));
    }
    for (uint32_t owner = 0; owner < roster->slot_count; owner++) {
        if (rk_slot_set_has(&p.furthest->local_owners, owner)) {
            RK_TRY(plan_local(&p, owner, error));
        }
    }
    plan->epoch = roster->epoch;
    return REKNIT_OK;
}
