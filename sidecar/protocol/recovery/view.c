#include "protocol/recovery/view.h"

#include <inttypes.h>

#include "base/text.h"

bool rk_rescues_equal(const rk_rescue *a, const rk_rescue *b) {
    return a->may_leave == b->may_leave && a->checkpoint == b->checkpoint &&
           a->common == b->common && rk_slot_set_equal(&a->parts, &b->parts);
}

bool rk_hints_equal(const rk_leader_hints *a, const rk_leader_hints *b) {
    return a->epoch == b->epoch && a->hold == b->hold && a->save == b->save &&
           a->all_may_leave == b->all_may_leave && rk_slot_set_equal(&a->awaited, &b->awaited) &&
           a->stalled_locals == b->stalled_locals && a->hang == b->hang &&
           rk_rescues_equal(&a->rescue, &b->rescue) && a->stalled_call == b->stalled_call &&
           rk_slot_set_equal(&a->stalled, &b->stalled);
}

void rk_view_copy(rk_view *to, const rk_view *from) {
    to->incarnation = from->incarnation;
    rk_roster_copy(&to->roster, &from->roster);
    int seat = rk_roster_find(&from->roster, from->incarnation);
    rk_plan_extract(&to->plan, &from->plan, (uint32_t)seat);
    to->hints = from->hints;
    to->notice = from->notice;
    to->failure = from->failure;
    rk_text_copy(to->reason, sizeof to->reason, from->reason);
}

void rk_view_free(rk_view *view) {
    rk_roster_free(&view->roster);
    rk_plan_free(&view->plan);
}

bool rk_is_reading_disk(const rk_roster *roster, const rk_plan *plan,
                        const rk_member_status *status) {
    return plan->epoch == roster->epoch && !status->has_history &&
           (plan->from_disk || (plan->checkpoint == 0 && roster->rollback.inherited.position > 0));
}

bool rk_view_tell_wait(const rk_view *view, rk_slot_set *told, rk_error *sentence) {
    if (rk_slot_set_equal(told, &view->hints.awaited)) {
        return false;
    }
    *told = view->hints.awaited;
    uint32_t count = rk_slot_set_count(told);
    rk_error_set(sentence, "The job is waiting for %" PRIu32 " of %" PRIu32 " workers (slot%s %s).",
                 count, view->roster.slot_count, count == 1 ? "" : "s",
                 rk_slot_set_describe(told, 1).text);
    return count > 0;
}
