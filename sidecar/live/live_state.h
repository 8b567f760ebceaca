/* A member's side of live state, as the engine drives it. context.h lists the parts. */
#pragma once

#include "live/borrower.h"
#include "live/lender.h"

typedef struct {
    rk_live_context context;
    rk_images images;
    rk_lender lender;
    rk_borrower borrowers[RK_MAX_PROCESSES]; /* by local rank */
    rk_lent_sizes sizes;                     /* at the newest boundary that has begun */
} rk_live_state;

/* `context`, and the caller's fields of `images`, are set by then. */
void rk_live_state_init(rk_live_state *live, int64_t patience_ms);

/* A trainer has joined or, with NULL, has ended. */
void rk_live_state_set_session(rk_live_state *live, uint32_t local, rk_session *session);

/* Before the transport enters it. */
void rk_live_state_enter_epoch(rk_live_state *live);

/* What to poll for that trainer, or -1. `is_live`: messages are carried. */
int rk_live_state_fd(const rk_live_state *live, uint32_t local, bool is_live);

int64_t rk_live_state_timeout(const rk_live_state *live, int64_t timeout_ms);
