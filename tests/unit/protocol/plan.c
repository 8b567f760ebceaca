#include "protocol/recovery/plan.h"

#include <criterion/criterion.h>
#include <inttypes.h>

#include "base/text.h"
#include "unit/protocol/fixtures.h"

static rk_roster roster;
static rk_journal_state held[6]; /* by seat */
static const rk_journal_state *reports[6];
static rk_plan plan;
static rk_error error;

/* Three members at call 13, after 2 set-up calls and a checkpoint that ends at 10. */
static void set_up(void) {
    roster = roster_on("abc", 1);
    for (size_t slot = 0; slot < 3; slot++) {
        held[slot] = (rk_journal_state){.has_history = true,
                                        .setup_ended = true,
                                        .setup_count = 2,
                                        .checkpoint = 10,
                                        .oldest_result = 10,
                                        .done = 13};
        reports[slot] = &held[slot];
    }
}

static void tear_down(void) {
    rk_roster_free(&roster);
    rk_plan_free(&plan);
}

TestSuite(plan, .init = set_up, .fini = tear_down);

static void give_local_parts(void) {
    for (uint32_t owner = 0; owner < 3; owner++) {
        for (size_t slot = 0; slot < 3; slot++) {
            rk_slot_set_add(&held[slot].local_owners, owner);
        }
        rk_slot_set_add(&held[owner].local_held, owner);
        rk_slot_set_add(&held[(owner + 1) % 3].local_held, owner);
    }
}

static void expect_transfers(const rk_plan *made, const char *expected) {
    static const char *const kinds[] = {"entries", "shared", "local"};
    char text[256] = "";
    for (size_t i = 0; i < made->transfer_count; i++) {
        const rk_transfer *transfer = &made->transfers[i];
        rk_text_append(text, sizeof text, "%s%u>%u %s %" PRIu64 "-%" PRIu64, i ? ", " : "",
                       transfer->from, transfer->to, kinds[transfer->kind], transfer->first,
                       transfer->end);
    }
    cr_expect_str_eq(text, expected, "got: %s", text);
}

static void expect_plan(uint64_t checkpoint, uint64_t cut, const char *transfers) {
    cr_assert_eq(rk_plan_make(&roster, reports, &plan, &error), RK_PLAN_MADE, "%s", error.text);
    cr_expect_eq(plan.epoch, roster.epoch);
    cr_expect_eq(plan.checkpoint, checkpoint);
    cr_expect_eq(plan.cut, cut);
    expect_transfers(&plan, transfers);
}

static void expect_failure(rk_plan_outcome outcome, const char *words) {
    cr_assert_eq(rk_plan_make(&roster, reports, &plan, &error), outcome);
    cr_expect_eq(plan.epoch, 0);
    cr_expect(strstr(error.text, words), "%s", error.text);
}

Test(plan, members_that_agree_need_nothing) {
    give_local_parts();
    expect_plan(10, 13, "");
}

Test(plan, survivors_get_the_call_that_they_missed) {
    held[2].done = 14;
    expect_plan(10, 14, "2>0 entries 13-14, 2>1 entries 13-14");
}

Test(plan, a_newcomer_gets_everything_and_its_replicas_are_made_again) {
    give_local_parts();
    held[0] = (rk_journal_state){0};
    expect_plan(10, 13,
                "1>0 entries 0-2, 1>0 shared 0-1, 1>0 entries 10-13, 1>0 local 0-1, 2>0 local 2-3");
    rk_plan share = {0};
    rk_plan_extract(&share, &plan, 2);
    expect_transfers(&share, "2>0 local 2-3");
    rk_plan_free(&share);
}

Test(plan, a_staged_checkpoint_counts_once_one_member_has_committed_it) {
    give_local_parts();
    for (size_t slot = 0; slot < 3; slot++) {
        held[slot].staged = true;
        held[slot].staged_held = held[slot].local_held;
    }
    expect_plan(10, 13, "");
    held[1].staged = false;
    held[1].checkpoint = held[1].oldest_result = held[1].done = 14;
    expect_plan(14, 14, "");
}

Test(plan, the_donor_is_one_that_kept_its_results) {
    held[0] = (rk_journal_state){0};
    held[1].oldest_result = 11;
    expect_plan(10, 13, "2>0 entries 0-2, 2>0 shared 0-1, 2>0 entries 10-13");
    held[2].oldest_result = 11;
    expect_failure(RK_PLAN_ROLL_BACK, "slot 0 cannot catch up");
}

Test(plan, fails_when_every_copy_of_a_local_part_is_lost) {
    give_local_parts();
    reports[1] = reports[2] = NULL;
    expect_failure(RK_PLAN_LOST, "the local checkpoint of slot 1 was lost");
}

Test(plan, never_starts_from_zero) {
    held[0] = held[1] = (rk_journal_state){0};
    reports[2] = NULL;
    expect_failure(RK_PLAN_LOST, "every worker that had the job's state was lost");
}

Test(plan, refuses_reports_that_cannot_both_be_true) {
    held[1].done = 11;
    expect_failure(RK_PLAN_ABSURD, "slot 1 reports call 11 while another reports 13");
}

Test(plan, brings_a_member_the_calls_that_one_vote_has_completed_elsewhere) {
    held[1].done = 10;
    held[1].voted_until = 12;
    expect_failure(RK_PLAN_ABSURD, "slot 1 reports call 10 while another reports 13");
    held[1].voted_until = 13;
    expect_plan(10, 13, "2>1 entries 10-13");
}

Test(plan, an_understudy_gets_the_set_up_alone) {
    give_local_parts();
    reports[3] = &held[3];
    expect_plan(10, 13, "1>3 entries 0-2");
}

Test(plan, a_retiring_member_passes_on_what_its_successor_lacks) {
    give_local_parts();
    held[3] = held[0];
    reports[3] = &held[3];
    roster.slots[3].retiring = true;
    held[0] =
        (rk_journal_state){.has_setup = true, .setup_ended = true, .setup_count = 2, .done = 2};
    expect_plan(10, 13, "3>0 shared 0-1, 3>0 entries 10-13, 1>0 local 0-1, 2>0 local 2-3");
}

Test(plan, a_dropped_slot_needs_no_results_and_keeps_no_replicas) {
    give_local_parts();
    roster.policy.min_workers = 2;
    roster.slots[1] = (rk_slot){.dropped = true};
    reports[1] = NULL;
    held[0].oldest_result = held[2].oldest_result = 12;
    expect_plan(10, 13, "0>2 local 0-1");
}

Test(plan, a_replay_that_diverged_forces_a_rollback) {
    held[2].diverged = true;
    expect_failure(RK_PLAN_ROLL_BACK, "rank 2 cannot replay");
    cr_expect_eq(plan.checkpoint, 10);
}

Test(plan, only_the_epoch_of_a_rollback_reads_from_disk) {
    held[0] = held[1] = held[2] = (rk_journal_state){0};
    roster.rollback = (rk_rollback){.epoch = roster.epoch, .from_disk = true, .to.position = 10};
    expect_plan(10, 10, "");
    cr_expect(plan.from_disk);
    roster.epoch++;
    expect_failure(RK_PLAN_LOST, "was lost");
}

Test(plan, the_state_of_retiring_members_alone_counts_only_while_a_successor_awaits_it) {
    held[3] = held[0];
    reports[3] = &held[3];
    roster.slots[3].retiring = true;
    held[0] = held[1] = held[2] = (rk_journal_state){0};
    expect_failure(RK_PLAN_ROLL_BACK, "one that had handed over");
    held[0] =
        (rk_journal_state){.has_setup = true, .setup_ended = true, .setup_count = 2, .done = 2};
    cr_expect_eq(rk_plan_make(&roster, reports, &plan, &error), RK_PLAN_MADE);
}
