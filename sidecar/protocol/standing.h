/* The two halves of a sidecar tell each other their whole state, never a change to it, so that a
 * missed or repeated telling does no harm. The member (member.h) gives the ledger (ledger.h) a
 * view, and the ledger gives the member a standing, which also goes to the leader. */
#pragma once

#include "protocol/plan.h"

typedef struct {
    uint64_t incarnation; /* changes when the member is evicted */
    rk_roster roster;
    rk_plan plan; /* this member's share; it counts only if its epoch is the roster's */
    /* Not OK: the job has failed, or this member has given up on it. */
    reknit_status failure;
    char reason[RK_ERROR_SIZE];
} rk_view;

void rk_view_copy(rk_view *to, const rk_view *from);
void rk_view_free(rk_view *view);

typedef struct {
    uint64_t incarnation;
    bool has_trainer; /* one has called init, with this environment */
    char environment[RK_ENVIRONMENT_SIZE];
    bool has_history;   /* by now, which a newcomer's report does not show */
    uint64_t epoch;     /* the newest that the ledger has paused for */
    rk_holdings report; /* as of that pause */
    bool link_broken;   /* in that epoch, to or from `broken_slot` */
    uint32_t broken_slot;
    bool finalized; /* so every rank has called finalize */
    /* Not OK: the job cannot go on. */
    reknit_status failure;
    char reason[RK_ERROR_SIZE];
} rk_standing;
