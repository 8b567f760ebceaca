/* How an epoch begins: a pure function of the roster and the members' reports. As a report never
 * changes, rival leaders of one epoch make the same plan. */
#pragma once

#include "protocol/recovery/journal_state.h"
#include "protocol/roster.h"

typedef enum {
    RK_TRANSFER_ENTRIES, /* the set-up entries or results from `first` up to `end` */
    RK_TRANSFER_SHARED,  /* the checkpoint's shared part */
    RK_TRANSFER_LOCAL,   /* the local part of slot `first` */
    RK_TRANSFER_KINDS
} rk_transfer_kind;

typedef struct {
    rk_transfer_kind kind;
    uint32_t from; /* seats */
    uint32_t to;
    uint64_t first;
    uint64_t end; /* first + 1 for a part */
} rk_transfer;

typedef struct {
    uint64_t epoch;      /* 0: no plan */
    uint32_t amendment;  /* not 0: it only brings a new understudy the set-up, while calls go on */
    uint64_t checkpoint; /* the highest that any member has committed */
    uint64_t cut;        /* the furthest that any member has come; calls from here on run live */
    rk_slot_set active;  /* at that checkpoint */
    bool from_disk;      /* every member reads the checkpoint that the roster's rollback names */
    bool new_setup;      /* with a rollback: the set-up results that the members hold will not do */
    bool boundary;       /* the checkpoint is one */
    bool retiring_lends; /* only retiring members have the state that the trainers must borrow */
    rk_slot_set know_progress; /* the slots whose reports say so */
    /* Every member sends in this order and, independently, receives in this order. The first
     * unfinished transfer thus has both its ends, and none can deadlock. */
    rk_transfer *transfers;
    size_t transfer_count;
    size_t capacity;
} rk_plan;

/* From the cheapest way to recover to none. */
typedef enum {
    RK_PLAN_MADE,
    RK_PLAN_ROLL_BACK, /* the plan's checkpoint is whole in memory, but there is no replay from it
                        */
    RK_PLAN_LOST,      /* no checkpoint is whole in memory */
    RK_PLAN_ABSURD,    /* the reports contradict the protocol */
} rk_plan_outcome;

/* `reports` has an item for each seat, NULL for an empty one. Unless the plan is made, `why` says
 * what stood in its way. */
REKNIT_MUST_USE rk_plan_outcome rk_plan_make(const rk_roster *roster,
                                             const rk_journal_state *const *reports, rk_plan *plan,
                                             rk_error *why);

static inline bool rk_plan_is_for(const rk_plan *plan, const rk_roster *roster) {
    return plan->epoch == roster->epoch && plan->amendment == roster->amendment;
}

/* Copies the plan, with only the transfers to or from `seat`. */
void rk_plan_extract(rk_plan *to, const rk_plan *from, uint32_t seat);

void rk_plan_add(rk_plan *plan, rk_transfer transfer);
void rk_plan_free(rk_plan *plan);
