/* States that the simulator meets once in many thousands of seeds. Slot 0's member leads. */
#include <criterion/criterion.h>

#include "protocol/membership/decision.h"
#include "unit/protocol/fixtures.h"

enum {
    TIMEOUT_MS = 5000,
    SLOTS = 3,
    CHECKPOINT = 5,
    EARLIER_CHECKPOINT = 3
};

static rk_member member;
static rk_roster *const roster = &member.view.roster;

static void set_up(void) {
    member.config.heartbeat_timeout_ms = TIMEOUT_MS;
    member.now = 100 * TIMEOUT_MS;
    member.leading = true;
    *roster = roster_on("abc", 0);
    roster->leader = roster->slots[0].member;
    roster->policy.has_checkpoint_dir = true;
    member.view.incarnation = roster->leader.incarnation;
}

static void tear_down(void) {
    rk_peers_clear(&member.peers);
    rk_plan_free(&member.leadership.plan);
    rk_roster_free(&member.proposal);
    rk_view_free(&member.view);
}

TestSuite(leader, .init = set_up, .fini = tear_down);

static rk_slot_set slots_of(uint32_t bits) {
    rk_slot_set set = {0};
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        if (bits >> slot & 1) {
            rk_slot_set_add(&set, slot);
        }
    }
    return set;
}

/* Gives its heartbeat, that of a member which has paused for this epoch at that checkpoint. */
static rk_heartbeat *hear(uint32_t seat, uint64_t checkpoint) {
    rk_heartbeat heartbeat = {
        .identity = roster->slots[seat].member,
        .epoch = roster->epoch,
        .progress = {.done = checkpoint, .checkpoint = checkpoint, .savable = checkpoint},
        .status = {.incarnation = roster->slots[seat].member.incarnation,
                   .epoch = roster->epoch,
                   .has_trainer = true,
                   .has_history = true,
                   .has_state = true,
                   .report = {.has_history = true,
                              .setup_ended = true,
                              .setup_count = 1,
                              .checkpoint = checkpoint,
                              .oldest_result = checkpoint,
                              .done = checkpoint}}};
    rk_peers_seat(&member.peers, member.now, roster);
    rk_peers_hear(&member.peers, member.now, 0, &heartbeat);
    rk_roster_copy(&member.proposal, roster);
    return &member.peers.seats[seat]->last;
}

/* Of a member that was paused inside the call that makes CHECKPOINT. */
static rk_heartbeat *hear_of_staging(uint32_t seat) {
    rk_heartbeat *heartbeat = hear(seat, EARLIER_CHECKPOINT);
    heartbeat->status.report.done = heartbeat->progress.done = CHECKPOINT - 1;
    heartbeat->status.report.staged = true;
    return heartbeat;
}

static void give_notice(rk_heartbeat *heartbeat) {
    heartbeat->notice = (rk_notice){.source = "sigterm", .deadline_ms = member.now + 1000};
}

static void pause_without_last_slot(void) {
    roster->phase = RK_PHASE_PAUSED;
    roster->slots[SLOTS - 1] = (rk_slot){.last_loss = RK_LOSS_CLOSED};
}

static void take_plan(rk_plan_outcome outcome, rk_plan plan) {
    member.leadership.planned_epoch = plan.epoch = roster->epoch;
    member.leadership.planned_at = member.now;
    member.leadership.plan_outcome = outcome;
    member.leadership.plan = plan;
}

Test(leader, needs_a_local_part_that_only_its_owner_has_told_of) {
    rk_heartbeat *other = hear(0, 0);
    rk_member_status *owner = &hear(1, CHECKPOINT)->status;
    owner->local_owners = owner->local_held = slots_of(0x2);
    cr_assert_not(rk_can_recover_without_seat(&member, 1));
    member.peers.seats[1]->heard_at -= 2 * TIMEOUT_MS;
    cr_assert_not(rk_can_recover_without_seat(&member, 1), "it was forgotten with its silence");
    other->status.local_held = owner->local_held;
    cr_assert(rk_can_recover_without_seat(&member, 1));
}

Test(leader, has_a_part_written_that_is_only_staged) {
    pause_without_last_slot();
    rk_heartbeat *behind = hear_of_staging(0);
    rk_heartbeat *ahead = hear(1, CHECKPOINT);
    behind->status.report.staged_held = slots_of(0x1);
    ahead->status.local_owners = slots_of(0x3);
    ahead->status.local_held = slots_of(0x2);
    give_notice(behind);
    give_notice(ahead);
    rk_hint_at_rescue(&member);
    for (uint32_t slot = 0; slot < 2; slot++) {
        const rk_rescue *rescue = &member.peers.seats[slot]->rescue;
        rk_slot_set own = slots_of(1U << slot);
        cr_assert(rescue->checkpoint == CHECKPOINT && rk_slot_set_equal(&rescue->parts, &own));
    }
}

Test(leader, lets_no_member_leave_whose_trainer_may_yet_make_a_checkpoint) {
    hear(0, CHECKPOINT);
    rk_heartbeat *leaving = hear(1, CHECKPOINT);
    give_notice(leaving);
    rk_hint_at_rescue(&member);
    cr_assert_not(member.peers.seats[1]->rescue.may_leave);
    leaving->status.has_trainer = false;
    rk_hint_at_rescue(&member);
    cr_assert(member.peers.seats[1]->rescue.may_leave);
}

Test(leader, keeps_a_member_in_a_pause_if_the_rest_have_only_staged_its_checkpoint) {
    pause_without_last_slot();
    take_plan(RK_PLAN_MADE, (rk_plan){.checkpoint = CHECKPOINT, .cut = CHECKPOINT});
    give_notice(hear(1, CHECKPOINT));
    hear_of_staging(0);
    cr_assert_not(rk_release_from_pause(&member));
    hear(0, CHECKPOINT);
    cr_assert(rk_release_from_pause(&member));
}

/* A trainer may be asking that member for live state, and only an epoch ends its wait. */
Test(leader, lets_a_retiring_lender_go_by_an_epoch_even_after_an_amendment) {
    roster->amendment = 1;
    roster->slots[SLOTS + 1] = (rk_slot){.member.incarnation = 200, .retiring = true};
    const uint32_t seats[] = {0, 1, 2, SLOTS + 1};
    for (size_t i = 0; i < RK_COUNT(seats); i++) {
        rk_member_status *status = &hear(seats[i], CHECKPOINT)->status;
        status->synced_epoch = roster->epoch;
        status->amendment = roster->amendment;
        status->report.boundary = true;
    }
    member.self = member.peers.seats[0]->last;
    member.store_busy = true; /* so that it only plans */
    rk_leader_advance(&member);
    member.store_busy = false;
    cr_assert(rk_decide(&member));
    cr_assert_eq(rk_roster_find(&member.proposal, 200), RK_NO_SLOT);
    cr_assert_eq(member.proposal.epoch, roster->epoch + 1);
}

/* Every slot has a local part, and the member has read those of `parts`. */
static rk_member_status *hear_of_reading(uint32_t slot, uint32_t parts) {
    rk_member_status *status = &hear(slot, CHECKPOINT)->status;
    status->has_history = status->has_state = parts != 0;
    status->synced_epoch = parts != 0 ? roster->epoch : 0;
    status->local_owners = slots_of(0x7);
    status->local_held = slots_of(parts);
    return status;
}

Test(leader, lets_all_read_a_checkpoint_before_it_pauses_for_a_divergence) {
    take_plan(RK_PLAN_MADE, (rk_plan){.checkpoint = CHECKPOINT, .from_disk = true});
    hear_of_reading(0, 0x1)->diverged = true;
    hear_of_reading(1, 0x2);
    hear_of_reading(2, 0);
    cr_assert_not(rk_roll_back_or_fail(&member));
    hear_of_reading(2, 0x4);
    cr_assert(rk_roll_back_or_fail(&member));
}

Test(leader, waits_for_a_slow_disk_until_the_others_have_every_part) {
    take_plan(RK_PLAN_MADE, (rk_plan){.checkpoint = CHECKPOINT, .from_disk = true});
    hear_of_reading(0, 0x1);
    hear_of_reading(1, 0x6);
    hear_of_reading(2, 0);
    cr_assert_not(rk_roll_back_or_fail(&member), "the disk has had no time");
    member.leadership.planned_at -= RK_STALL_TIMEOUTS * TIMEOUT_MS;
    cr_assert(rk_roll_back_or_fail(&member));
    hear_of_reading(1, 0x2);
    cr_assert_not(rk_roll_back_or_fail(&member));
}

/* Once any back-off has passed. */
static void act_on_plan(rk_plan_outcome outcome, rk_plan plan) {
    take_plan(outcome, plan);
    member.leadership.planned_at -= TIMEOUT_MS;
    cr_assert(rk_roll_back_or_fail(&member));
    rk_roster_copy(roster, &member.proposal);
}

static void roll_back_to(uint64_t checkpoint) {
    hear(0, checkpoint);
    act_on_plan(RK_PLAN_ROLL_BACK, (rk_plan){.checkpoint = checkpoint});
}

/* As when the newer one is in memory, or keeps being damaged, and the older is on disk. */
Test(leader, fails_a_job_that_returns_to_two_checkpoints_by_turns) {
    for (int turn = 0; turn <= 8; turn++) {
        cr_assert_eq(roster->phase, RK_PHASE_RUNNING);
        roll_back_to(turn % 2 == 0 ? CHECKPOINT : EARLIER_CHECKPOINT);
    }
    cr_assert(strstr(roster->reason, "Rolling back 8 times has not helped"));
}

static void lose_all_at(uint64_t step) {
    roster->may_start_over = true;
    roster->policy.has_checkpoint_dir = false;
    roster->step = step;
    hear(0, 0);
    act_on_plan(RK_PLAN_LOST, (rk_plan){0});
}

Test(leader, starts_an_unchanged_script_over_only_while_it_gets_further) {
    for (uint64_t turn = 1; turn <= 28; turn++) {
        cr_assert_eq(roster->phase, RK_PHASE_RUNNING);
        lose_all_at(RK_MIN(turn, 20));
    }
    cr_assert(strstr(roster->reason, "Rolling back 8 times has not helped"));
}

Test(leader, keeps_a_deleted_jobs_pods_while_only_an_older_image_can_be_saved) {
    pause_without_last_slot();
    member.leadership.job_deleted = true;
    for (uint64_t savable = EARLIER_CHECKPOINT; savable <= CHECKPOINT; savable++) {
        for (uint32_t slot = 0; slot < SLOTS - 1; slot++) {
            rk_heartbeat *heartbeat = hear(slot, CHECKPOINT);
            heartbeat->progress.savable = savable;
            heartbeat->notice.deadline_ms = member.now + RK_PLANNED_NOTICE_MS;
        }
        rk_leader_hints hints = {0};
        rk_hint_at_deletion(&member, &hints);
        cr_assert_eq(hints.all_may_leave, savable == CHECKPOINT);
    }
}

Test(leader, counts_rollbacks_afresh_from_each_further_checkpoint) {
    for (uint64_t turn = 0; turn < 40; turn++) {
        roll_back_to(CHECKPOINT + turn / 8);
        cr_assert_eq(roster->phase, RK_PHASE_RUNNING);
    }
}
