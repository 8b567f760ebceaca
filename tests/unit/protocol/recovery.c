/* One member's recovery state, in cases that the simulator does not make. */
#include "protocol/recovery/recovery.h"

#include <criterion/criterion.h>

#include "fixtures.h"

/* The leader begins an epoch to find the divergence in the report, and another if it is not there.
 */
Test(recovery, a_divergence_is_dropped_with_the_history_that_an_understudy_lacks) {
    rk_view view = {.incarnation = 7, .roster = roster_on("ab", 1)};
    rk_slot understudy = {.member.incarnation = view.incarnation, .since_epoch = view.roster.epoch};
    view.roster.slots[2] = understudy;
    rk_recovery recovery;
    rk_recovery_init(&recovery, view.incarnation);
    cr_assert_eq(rk_recovery_follow(&recovery, &view), RK_STEP_PAUSE);
    rk_recovery_diverge(&recovery, "it cannot replay its set-up");
    cr_assert(recovery.role == RK_ROLE_UNDERSTUDY && recovery.status.diverged);

    view.roster.epoch++;
    view.roster.slots[0] = understudy;
    view.roster.slots[2] = (rk_slot){0};
    cr_assert_eq(rk_recovery_follow(&recovery, &view), RK_STEP_PAUSE);
    cr_assert_eq(recovery.status.diverged, recovery.status.report.diverged);
    rk_roster_free(&view.roster);
}
