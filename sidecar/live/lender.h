/* Answers the fetches of lent state that come to this member, from itself too. */
#pragma once

#include "live/context.h"
#include "live/export.h"

typedef struct {
    rk_export export;
    rk_state_request request;
    bool wanted; /* false once its epoch is over */
} rk_loan;

typedef struct {
    rk_live_context *context;
    rk_loan loans[RK_MAX_PROCESSES]; /* by local rank */
} rk_lender;

/* Takes the trainers' answers and, if `may_answer`, the fetches. Returns whether it did anything.
 */
bool rk_lender_drive(rk_lender *lender, bool may_answer);

/* The borrowers will ask again. */
void rk_lender_enter_epoch(rk_lender *lender);
