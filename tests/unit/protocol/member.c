/* Orders of events that the simulator meets too seldom. One real member leads slot 1's. */
#include "protocol/membership/member.h"

#include <criterion/criterion.h>
#include <string.h>

#include "protocol/membership/control_codec.h"
#include "protocol/membership/member_state.h"

enum {
    TIMEOUT_MS = 5000,
    ACCEPTED_LINK = 1
};

static const rk_identity own = {.incarnation = 1, .pod_uid = "a"};
static const rk_identity other = {.incarnation = 3, .pod_uid = "b"};
static const rk_identity retiree = {.incarnation = 5, .pod_uid = "c"};
static const rk_identity newcomer = {.incarnation = 7, .pod_uid = "d"};

static rk_member *member;
static int64_t now;
static uint64_t last_link = ACCEPTED_LINK;
static uint64_t incarnation;
static size_t writes;
static rk_roster written;

static uint64_t dial(void *context, const rk_identity *whom) {
    (void)context;
    cr_assert_eq(whom->incarnation, other.incarnation);
    return ++last_link;
}

static void send_bytes(void *context, uint64_t link, const void *bytes, size_t length) {
    (void)context, (void)link, (void)bytes, (void)length;
}

static void hang_up(void *context, uint64_t link) {
    (void)context, (void)link;
}

static void read_roster(void *context) {
    (void)context;
}

static void write_roster(void *context, const rk_roster *roster) {
    (void)context;
    writes++;
    rk_roster_copy(&written, roster);
}

static void watch_pods(void *context, bool wanted) {
    (void)context, (void)wanted;
}

static void view_changed(void *context, const rk_view *view) {
    (void)context;
    incarnation = view->incarnation;
}

static void pass(int64_t milliseconds) {
    for (int64_t end = now + milliseconds; now < end;) {
        rk_member_advance(member, ++now);
    }
}

static void hear_heartbeat(uint64_t link, const rk_heartbeat *heartbeat) {
    rk_buffer bytes = {0};
    rk_heartbeat_encode(heartbeat, now, &bytes);
    rk_member_message(member, now, link, bytes.data, bytes.length);
    rk_buffer_free(&bytes);
    pass(1);
}

static void hear(uint64_t link, uint64_t revision) {
    hear_heartbeat(link, &(rk_heartbeat){.identity = other, .revision = revision});
}

static void close_link(uint64_t link) {
    rk_member_link_closed(member, now, link);
    pass(1);
}

/* It leads from revision 2 on. */
static void lead(rk_slot others_handover_seat, bool has_checkpoint_dir) {
    rk_member_config config = {
        .identity = own, .heartbeat_timeout_ms = TIMEOUT_MS, .rejoin_timeout_ms = INT32_MAX};
    rk_member_actions actions = {.dial = dial,
                                 .send = send_bytes,
                                 .hang_up = hang_up,
                                 .read_roster = read_roster,
                                 .write_roster = write_roster,
                                 .watch_pods = watch_pods,
                                 .view_changed = view_changed};
    rk_slot seats[4] = {{.member = own}, {.member = other}, [3] = others_handover_seat};
    rk_roster roster = {.version = "2",
                        .revision = 2,
                        .epoch = 1,
                        .phase = RK_PHASE_RUNNING,
                        .leader = own,
                        .policy = {.min_workers = 2, .has_checkpoint_dir = has_checkpoint_dir},
                        .slot_count = 2,
                        .slots = seats};
    member = rk_member_create(&config, &actions, now);
    pass(1);
    rk_member_roster_read(member, now, REKNIT_OK, &roster, NULL);
}

static void hold_state(bool held) {
    rk_member_set_status(member, &(rk_member_status){.incarnation = own.incarnation,
                                                     .has_history = held,
                                                     .has_state = held});
}

static void set_up(void) {
    lead((rk_slot){0}, false);
    hold_state(true);
}

static void set_up_after_a_hand_over(void) {
    lead((rk_slot){.member = retiree, .retiring = true}, false);
}

static void tear_down(void) {
    rk_member_destroy(member);
    rk_roster_free(&written);
}

TestSuite(member, .init = set_up, .fini = tear_down);

Test(member, evicts_at_once_one_that_hung_up_and_does_not_pick_up) {
    hear(ACCEPTED_LINK, 2);
    close_link(ACCEPTED_LINK);
    cr_assert(last_link > ACCEPTED_LINK && writes == 0);
    close_link(last_link);
    cr_assert(writes == 1 && written.slots[1].last_loss == RK_LOSS_CLOSED);
}

Test(member, waits_for_one_with_the_only_state_until_its_pod_is_gone) {
    hold_state(false);
    hear(ACCEPTED_LINK, 2);
    close_link(ACCEPTED_LINK);
    close_link(last_link);
    pass(TIMEOUT_MS / 2);
    cr_assert_eq(writes, 0);
    rk_member_pods(member, &(rk_pod){.uid = "a"}, 1);
    pass(1);
    cr_assert(writes == 1 && written.slots[1].last_loss == RK_LOSS_POD_GONE);
}

Test(member, keeps_one_that_is_back_before_the_dial_fails) {
    hear(ACCEPTED_LINK, 2);
    close_link(ACCEPTED_LINK);
    uint64_t probe = last_link;
    hear(++last_link, 2);
    close_link(probe);
    pass(TIMEOUT_MS / 2);
    cr_assert_eq(writes, 0);
}

Test(member, calls_one_that_lost_its_link_before_it_knew_the_leader) {
    hear(ACCEPTED_LINK, 1);
    close_link(ACCEPTED_LINK);
    pass(TIMEOUT_MS / 2);
    cr_assert(last_link > ACCEPTED_LINK && writes == 0);
}

static void admit_newcomer(void) {
    hear(ACCEPTED_LINK, 2);
    close_link(ACCEPTED_LINK);
    close_link(last_link);
    rk_member_roster_written(member, now, REKNIT_OK, "3");
    hear_heartbeat(++last_link, &(rk_heartbeat){.identity = newcomer,
                                                .revision = written.revision,
                                                .epoch = written.epoch,
                                                .status.has_trainer = true});
    cr_assert(writes == 2 && rk_roster_find(&written, newcomer.incarnation) == 1);
    rk_member_roster_written(member, now, REKNIT_OK, "4");
}

/* A pod is listed before its sidecar starts, and the next list may be the one that lacks it. */
Test(member, evicts_a_newcomer_whose_pod_was_last_listed_before_it_spoke) {
    const rk_pod pods[] = {{.uid = "a"}, {.uid = "b"}, {.uid = "d"}};
    rk_member_pods(member, pods, 3);
    admit_newcomer();
    rk_member_pods(member, pods, 1);
    pass(1);
    cr_assert(writes == 3 && written.slots[1].last_loss == RK_LOSS_POD_GONE);
}

Test(member, keeps_a_newcomer_whose_pod_is_yet_to_be_listed) {
    const rk_pod pods[] = {{.uid = "a"}, {.uid = "b"}};
    rk_member_pods(member, pods, 2);
    admit_newcomer();
    rk_member_pods(member, pods, 1);
    pass(1);
    cr_assert_eq(writes, 2);
}

TestSuite(retiring, .init = set_up_after_a_hand_over, .fini = tear_down);

/* Were it kept, and the others left with their checkpoint on disk, its older one would win. */
Test(retiring, goes_when_a_later_hold_ends) {
    rk_member_status held = {.has_history = true, .synced_epoch = 1, .held_epoch = 1};
    held.incarnation = own.incarnation;
    rk_member_set_status(member, &held);
    held.incarnation = other.incarnation;
    hear_heartbeat(ACCEPTED_LINK,
                   &(rk_heartbeat){.identity = other, .revision = 2, .status = held});
    cr_assert(writes == 1 && written.epoch == 2);
    cr_assert_eq(rk_roster_find(&written, retiree.incarnation), RK_NO_SLOT);
    cr_assert_eq(rk_roster_seated(&written), 2);
}

Test(retiring, is_named_when_the_job_times_out_on_its_silence) {
    hear_heartbeat(ACCEPTED_LINK, &(rk_heartbeat){.identity = other,
                                                  .revision = 2,
                                                  .overdue = true,
                                                  .status.has_trainer = true});
    cr_assert(writes == 1 && written.phase == RK_PHASE_FAILED);
    cr_assert(strstr(written.reason, "slot 1 has a retiring worker that does not answer"), "%s",
              written.reason);
}

Test(member, takes_an_edited_roster_with_fewer_seats_than_its_own_number) {
    rk_slot seats[4] = {
        {.member = newcomer}, {.member = other}, [3] = {.member = own, .retiring = true}};
    rk_roster roster = {.version = "3",
                        .revision = 3,
                        .epoch = 2,
                        .phase = RK_PHASE_RUNNING,
                        .leader = other,
                        .policy.min_workers = 1,
                        .slot_count = 2,
                        .slots = seats};
    rk_member_roster_read(member, now, REKNIT_OK, &roster, NULL);
    pass(1);
    cr_assert_eq(incarnation, own.incarnation);

    rk_slot fewer[4] = {{.member = other}, [3].last_loss = RK_LOSS_POD_GONE}; /* beyond its end */
    roster.revision++;
    roster.epoch++;
    roster.slot_count = 1;
    roster.slots = fewer;
    rk_member_roster_read(member, now, REKNIT_OK, &roster, NULL);
    pass(1);
    cr_assert_neq(incarnation, own.incarnation, "it was not evicted");
    cr_assert_not(member->self.pod_gone);
}

static void list_pods(bool job_deleted, size_t ending) {
    rk_pod pods[] = {{.uid = "a"}, {.uid = "b"}};
    for (size_t i = 0; i < RK_COUNT(pods); i++) {
        pods[i].job_deleted = job_deleted;
        pods[i].notice =
            i < ending ? (rk_notice){"deletion", now + RK_PLANNED_NOTICE_MS} : (rk_notice){0};
    }
    rk_member_pods(member, pods, RK_COUNT(pods));
    pass(1);
}

/* Both have a trainer. The leader has written the checkpoint at which it holds. */
static void report(uint64_t others_held_epoch, rk_saving others_saving) {
    rk_member_status status = {
        .incarnation = own.incarnation, .has_trainer = true, .held_epoch = 1, .saving = RK_SAVED};
    rk_member_set_status(member, &status);
    status.held_epoch = others_held_epoch;
    status.saving = others_saving;
    hear_heartbeat(ACCEPTED_LINK,
                   &(rk_heartbeat){.identity = other, .revision = 2, .status = status});
}

Test(member, lets_all_leave_at_once_if_their_job_is_deleted) {
    report(0, RK_UNSAVED);
    list_pods(false, 2);
    cr_assert(!member->view.hints.all_may_leave);
    list_pods(true, 2);
    cr_assert(member->view.hints.all_may_leave);
}

static void set_up_with_a_checkpoint_dir(void) {
    lead((rk_slot){0}, true);
    report(0, RK_UNSAVED);
}

TestSuite(deleted_job, .init = set_up_with_a_checkpoint_dir, .fini = tear_down);

Test(deleted_job, holds_until_all_have_written_a_checkpoint) {
    const rk_leader_hints *hints = &member->view.hints;
    list_pods(true, 0);
    cr_assert(!hints->hold && !hints->all_may_leave);
    list_pods(true, 2);
    cr_assert(hints->hold && hints->save && !hints->all_may_leave);
    report(1, RK_SAVING);
    cr_assert(!hints->all_may_leave);
    report(1, RK_SAVED);
    cr_assert(hints->all_may_leave);
}

Test(deleted_job, waits_for_no_checkpoint_that_cannot_come) {
    hear(ACCEPTED_LINK, 2); /* with no trainer */
    list_pods(true, 1);
    cr_assert(!member->view.hints.all_may_leave);
    list_pods(true, 2);
    cr_assert(member->view.hints.all_may_leave);
}
