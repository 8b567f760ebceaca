#include "live/export.h"

bool rk_export_begin(rk_export *export, rk_session *session, const rk_state_range *range) {
    if (session->exporting) {
        return false;
    }
    *export = (rk_export){session->serial, session->local};
    session->exporting = true;
    session->exports_to_borrower = range->kind <= RK_RANGE_RESULT;
    session->export_length = range->length;
    rk_session_send_state(
        session,
        &(rk_state_message){.kind = RK_STATE_EXPORT, .call = session->completed, .range = *range});
    return true;
}

static rk_exported read_answer(const rk_session *session, rk_state_message *answer) {
    bool has_bytes = answer->span.length == session->export_length &&
                     rk_session_has_granted(session, &answer->span);
    if (answer->kind != RK_STATE_EXPORT || answer->outcome > RK_RANGE_LATER ||
        (answer->outcome == RK_RANGE_SENT && !has_bytes)) {
        return (rk_exported){.outcome = RK_RANGE_NO_STATE};
    }
    return (rk_exported){.outcome = (rk_range_outcome)answer->outcome,
                         .bytes = session->input + (has_bytes ? answer->span.offset : 0),
                         .range = answer->range};
}

bool rk_export_finish(rk_export *export, rk_session *const *sessions, rk_exported *exported) {
    rk_session *session = sessions[export->local];
    *exported = (rk_exported){.outcome = RK_RANGE_NO_STATE};
    if (session && session->serial == export->serial) {
        rk_state_message answer;
        if (!rk_session_receive_state(session, &answer)) {
            return false;
        }
        *exported = read_answer(session, &answer);
        session->exporting = false;
    }
    *export = (rk_export){0};
    return true;
}
