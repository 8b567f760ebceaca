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

Test(recovery, a_paused_member_commits_the_staged_checkpoint_that_it_is_told_to_write) {
    rk_view view = {.incarnation = 7, .roster = roster_on("ab", 1)};
    view.roster.slots[0].member.incarnation = view.incarnation;
    rk_recovery recovery;
    rk_recovery_init(&recovery, view.incarnation);
    recovery.held = (rk_journal_state){
        .has_history = true, .setup_ended = true, .setup_count = 1, .done = 4, .staged = true};
    recovery.status.epoch = view.roster.epoch++;
    cr_assert_eq(rk_recovery_follow(&recovery, &view), RK_STEP_PAUSE);

    view.hints = (rk_leader_hints){.epoch = view.roster.epoch, .rescue.checkpoint = 3};
    cr_assert_eq(rk_recovery_follow(&recovery, &view), RK_STEP_NONE);
    view.hints.rescue.checkpoint = 5;
    cr_assert_eq(rk_recovery_follow(&recovery, &view), RK_STEP_COMMIT);
    cr_assert_eq(rk_recovery_follow(&recovery, &view), RK_STEP_NONE);
    cr_assert(rk_recovery_take_rescue(&recovery, &(rk_rescue){0}));
    rk_roster_free(&view.roster);
}

Test(recovery, saves_its_older_image_if_its_trainers_cannot_be_saved) {
    static rk_recovery recovery = {.processes = 1,
                                   .held = {.has_history = true,
                                            .setup_ended = true,
                                            .setup_count = 1,
                                            .boundary = true,
                                            .image = 3,
                                            .checkpoint = 7,
                                            .done = 9},
                                   .cursors = {{.position = 9, .waited_at = 9}}};
    rk_recovery_cannot_save_boundary(&recovery, 5); /* one that it has passed since */
    cr_assert_eq(rk_recovery_savable(&recovery), 7);
    recovery.cursors[0].waits_for_message = true;
    rk_recovery_cannot_save_boundary(&recovery, 7);
    cr_assert_eq(rk_recovery_savable(&recovery), 3);
    recovery.cursors[0].waits_for_message = false;
    cr_assert_eq(rk_recovery_savable(&recovery), 7);
    rk_recovery_cannot_save_boundary(&recovery, 7);
    cr_assert_eq(rk_recovery_savable(&recovery), 3);
}
