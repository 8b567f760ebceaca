#include "live/live_state.h"

void rk_live_state_init(rk_live_state *live, int64_t patience_ms) {
    live->images.context = live->lender.context = &live->context;
    for (uint32_t local = 0; local < live->context.recovery->processes; local++) {
        live->borrowers[local] = (rk_borrower){
            .context = &live->context, .images = &live->images, .patience_ms = patience_ms};
    }
}

void rk_live_state_set_session(rk_live_state *live, uint32_t local, rk_session *session) {
    rk_borrower_reset(&live->borrowers[local]);
    live->context.sessions[local] = session;
}

void rk_live_state_enter_epoch(rk_live_state *live) {
    rk_lender_enter_epoch(&live->lender);
    for (uint32_t local = 0; local < live->context.recovery->processes; local++) {
        rk_borrower_enter_epoch(&live->borrowers[local]);
    }
}

int rk_live_state_fd(const rk_live_state *live, uint32_t local, bool is_live) {
    const rk_session *session = live->context.sessions[local];
    bool borrows = is_live && live->borrowers[local].source != RK_FROM_NOWHERE;
    return session && (session->exporting || borrows) ? session->state_fd : -1;
}

int64_t rk_live_state_timeout(const rk_live_state *live, int64_t timeout_ms) {
    for (uint32_t local = 0; local < live->context.recovery->processes; local++) {
        timeout_ms = rk_borrower_timeout(&live->borrowers[local], timeout_ms);
    }
    return timeout_ms;
}
