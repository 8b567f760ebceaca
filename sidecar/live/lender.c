#include "live/lender.h"

#include <string.h>

#include "protocol/recovery/processes.h"

/* Bounds the memory that many borrowers at once can take. */
enum {
    MOST_UNSENT_BYTES = 3 * RK_STATE_CHUNK_BYTES
};

static void answer(const rk_lender *lender, const rk_state_request *request,
                   rk_range_outcome outcome) {
    rk_transport_answer_state(lender->context->transport, request, outcome, (rk_span){0});
}

static void pass_on(const rk_lender *lender, const rk_state_request *request,
                    const rk_exported *exported) {
    rk_journal *journal = lender->context->journal;
    rk_span span;
    rk_error error;
    if (exported->outcome != RK_RANGE_SENT) {
        answer(lender, request, exported->outcome);
    } else if (rk_journal_alloc(journal, request->range.length, &span, &error) != REKNIT_OK) {
        answer(lender, request, RK_RANGE_BLOCKED);
    } else {
        memcpy(rk_journal_bytes(journal, span), exported->bytes, span.length);
        rk_transport_answer_state(lender->context->transport, request, RK_RANGE_SENT, span);
    }
}

/* False if it has to wait for its turn. */
static bool take(rk_lender *lender, const rk_state_request *request) {
    rk_live_context *context = lender->context;
    uint16_t holder = request->range.holder;
    uint32_t local = holder == RK_ANY_HOLDER ? RK_ANY_LOCAL_RANK : holder;
    switch (rk_recovery_lending(context->recovery, request->position, &local)) {
    case RK_LENDS_NOW:
        break;
    case RK_LENDS_LATER:
        answer(lender, request,
               rk_processes_wait_for_message(context->recovery) ? RK_RANGE_BLOCKED
                                                                : RK_RANGE_LATER);
        return true;
    default:
        answer(lender, request, RK_RANGE_NO_STATE);
        return true;
    }
    rk_loan *loan = &lender->loans[local];
    if (rk_export_is_busy(&loan->export) ||
        rk_transport_unsent_bytes(context->transport) > MOST_UNSENT_BYTES ||
        !rk_export_begin(&loan->export, context->sessions[local], &request->range)) {
        return false;
    }
    loan->request = *request;
    loan->wanted = true;
    return true;
}

bool rk_lender_drive(rk_lender *lender, bool may_answer) {
    rk_live_context *context = lender->context;
    bool moved = false;
    for (uint32_t local = 0; local < context->recovery->processes; local++) {
        rk_loan *loan = &lender->loans[local];
        rk_exported exported;
        if (rk_export_is_busy(&loan->export) &&
            rk_export_finish(&loan->export, context->sessions, &exported)) {
            if (loan->wanted) {
                pass_on(lender, &loan->request, &exported);
            }
            moved = true;
        }
    }
    const rk_state_request *next;
    while (may_answer && (next = rk_transport_next_state_request(context->transport)) &&
           take(lender, next)) {
        rk_transport_drop_state_request(context->transport);
        moved = true;
    }
    return moved;
}

void rk_lender_enter_epoch(rk_lender *lender) {
    for (uint32_t local = 0; local < lender->context->recovery->processes; local++) {
        lender->loans[local].wanted = false;
    }
}
