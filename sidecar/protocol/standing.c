#include "protocol/standing.h"

#include "base/text.h"

void rk_view_copy(rk_view *to, const rk_view *from) {
    to->incarnation = from->incarnation;
    rk_roster_copy(&to->roster, &from->roster);
    int slot = rk_roster_find(&from->roster, from->incarnation);
    rk_plan_extract(&to->plan, &from->plan, (uint32_t)slot);
    to->failure = from->failure;
    rk_text_copy(to->reason, sizeof to->reason, from->reason);
}

void rk_view_free(rk_view *view) {
    rk_roster_free(&view->roster);
    rk_plan_free(&view->plan);
}
