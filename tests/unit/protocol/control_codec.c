#include "protocol/membership/control_codec.h"

#include <criterion/criterion.h>
#include <stdlib.h>

#include "base/memory.h"
#include "unit/protocol/fixtures.h"

enum {
    SENT_AT = 1000,
    RECEIVED_AT = 777000
};

static const rk_roster no_roster;

static rk_buffer encoded_heartbeat(void) {
    rk_heartbeat heartbeat = {
        .identity = {1, "uid", "pod", "node", "::1", 7470, 7471},
        .index = RK_NO_SLOT,
        .revision = 2,
        .epoch = 3,
        .overdue = true,
        .notice = {"sigterm", SENT_AT + 30000},
        .progress = {.done = 8, .step = 4, .answered = 3, .waiting = true, .late = 6, .hangs = 1},
        .status = {.has_trainer = true,
                   .environment = "a=1\n",
                   .epoch = 5,
                   .report = {.staged = true, .setup_count = 6, .checkpoint = 7, .done = 8},
                   .broken_seat = 9,
                   .failure = REKNIT_NO_MEMORY,
                   .reason = "why"}};
    rk_slot_set_add(&heartbeat.status.report.local_held, RK_MAX_WORKERS - 1);
    rk_buffer buffer = {0};
    rk_heartbeat_encode(&heartbeat, SENT_AT, &buffer);
    return buffer;
}

static rk_buffer encoded_update(void) {
    rk_roster roster = roster_on("ab", 1);
    roster.slots[1].last_loss = RK_LOSS_LINK;
    *rk_roster_handover_seat(&roster, 1) = (rk_slot){.member.incarnation = 5, .retiring = true};
    roster.rollback = (rk_rollback){.generation = 2, .from_disk = true, .to.position = 8};
    roster.setbacks = (rk_setbacks){.call = 8, .crash_loops = 1, .reason = "why"};
    rk_plan plan = {.epoch = 7, .checkpoint = 8, .cut = 9};
    rk_plan_add(&plan, (rk_transfer){RK_TRANSFER_LOCAL, 0, 1, 1, 2});
    rk_buffer buffer = {0};
    rk_leader_update update = {.leader = 100,
                               .minority = 1,
                               .degraded = true,
                               .hints = {.epoch = 7, .hold = true, .stalled_call = 9},
                               .pod_listed = true,
                               .notice.source = "taint:spot",
                               .roster = &roster,
                               .plan = &plan};
    rk_update_encode(&update, SENT_AT, &buffer);
    rk_roster_free(&roster);
    rk_plan_free(&plan);
    return buffer;
}

/* As either message, from a block of the exact size, so that ASan sees a read past its end. */
static bool decodes(const uint8_t *bytes, size_t length) {
    void *copy = memcpy(rk_allocate(1, length), bytes, length);
    rk_heartbeat heartbeat;
    rk_leader_update update;
    rk_roster roster = {0};
    rk_plan plan = {0};
    bool accepted =
        rk_heartbeat_decode(&heartbeat, RECEIVED_AT, copy, length) ||
        rk_update_decode(&update, &no_roster, &roster, &plan, RECEIVED_AT, copy, length);
    rk_roster_free(&roster);
    rk_plan_free(&plan);
    free(copy);
    return accepted;
}

static void expect_same_and_free(rk_buffer *a, rk_buffer *b) {
    cr_assert_eq(a->length, b->length);
    cr_expect_eq(memcmp(a->data, b->data, a->length), 0);
    rk_buffer_free(a);
    rk_buffer_free(b);
}

Test(messages, a_heartbeat_survives_the_wire) {
    rk_buffer sent = encoded_heartbeat();
    rk_heartbeat heartbeat;
    cr_assert(rk_heartbeat_decode(&heartbeat, RECEIVED_AT, sent.data, sent.length));
    cr_expect_eq(heartbeat.index, RK_NO_SLOT);
    cr_expect_eq(heartbeat.status.incarnation, 1);
    cr_expect_eq(heartbeat.status.report.done, 8);
    cr_expect(rk_slot_set_has(&heartbeat.status.report.local_held, RK_MAX_WORKERS - 1));
    cr_expect_str_eq(heartbeat.status.reason, "why");
    cr_expect_eq(heartbeat.notice.deadline_ms, RECEIVED_AT + 30000, "clocks are not shared");
    rk_buffer again = {0};
    rk_heartbeat_encode(&heartbeat, RECEIVED_AT, &again);
    expect_same_and_free(&sent, &again);
}

Test(messages, an_update_survives_the_wire) {
    rk_buffer sent = encoded_update();
    rk_leader_update update;
    rk_roster roster = {0};
    rk_plan plan = {0};
    cr_assert(
        rk_update_decode(&update, &no_roster, &roster, &plan, RECEIVED_AT, sent.data, sent.length));
    RK_ASSERT(roster.slots && plan.transfers);
    cr_expect_str_eq(roster.slots[1].member.pod, "pod-1");
    cr_expect_eq(roster.slots[1].last_loss, RK_LOSS_LINK);
    cr_expect_eq(plan.transfers[0].kind, RK_TRANSFER_LOCAL);
    cr_expect(rk_roster_handover_seat(&roster, 1)->retiring && roster.rollback.to.position == 8);
    cr_expect(update.hints.hold && !update.hints.save);
    cr_expect(rk_notice_given(&update.notice) && update.notice.deadline_ms == 0);
    rk_buffer again = {0};
    rk_update_encode(&update, RECEIVED_AT, &again);
    expect_same_and_free(&sent, &again);
    rk_roster_free(&roster);
    rk_plan_free(&plan);
}

Test(messages, any_run_of_slots_takes_the_same_few_bytes) {
    static const uint32_t edges[] = {
        0, 1, 7, 8, 9, 63, 64, 65, 200, RK_MAX_WORKERS - 1, RK_MAX_WORKERS};
    rk_heartbeat heartbeat = {.identity.incarnation = 1};
    rk_buffer sent = {0};
    rk_heartbeat_encode(&heartbeat, SENT_AT, &sent);
    size_t without = sent.length;
    for (size_t first = 0; first < RK_COUNT(edges); first++) {
        for (size_t end = first + 1; end < RK_COUNT(edges); end++) {
            rk_slot_set run = {0};
            for (uint32_t slot = edges[first]; slot < edges[end]; slot++) {
                rk_slot_set_add(&run, slot);
            }
            heartbeat.status.local_owners = run;
            rk_buffer_clear(&sent);
            rk_heartbeat_encode(&heartbeat, SENT_AT, &sent);
            cr_assert_eq(sent.length, without + 4);
            cr_assert(rk_heartbeat_decode(&heartbeat, SENT_AT, sent.data, sent.length));
            cr_assert(rk_slot_set_equal(&heartbeat.status.local_owners, &run));
        }
    }
    rk_buffer_free(&sent);
}

/* Gives one slot a new member in the next revision. */
static void replace(rk_roster *roster, uint32_t slot, rk_roster_changes *changes) {
    rk_roster before = {0};
    rk_roster_copy(&before, roster);
    roster->revision++;
    roster->slots[slot].member.incarnation += 1000;
    rk_roster_changes_note(changes, &before, roster);
    rk_roster_free(&before);
}

/* Whether the holder of `held` gets the roster from a delta since that revision. */
static bool gets_roster(rk_roster *roster, rk_roster_delta delta, const rk_roster *held) {
    rk_buffer sent = {0};
    rk_leader_update update = {.roster = roster, .delta = delta};
    rk_update_encode(&update, SENT_AT, &sent);
    rk_roster made = {0};
    cr_assert(
        rk_update_decode(&update, held, &made, &(rk_plan){0}, SENT_AT, sent.data, sent.length));
    cr_expect_eq(made.revision, roster->revision);
    if (update.roster) {
        cr_expect_arr_eq(made.slots, roster->slots, rk_roster_seats(roster) * sizeof(rk_slot));
    }
    rk_roster_free(&made);
    rk_buffer_free(&sent);
    return update.roster != NULL;
}

Test(messages, a_delta_serves_only_a_member_that_has_the_other_seats) {
    rk_roster held = roster_on("abcd", 1);
    held.revision = 5;
    rk_roster roster = {0};
    rk_roster_copy(&roster, &held);
    rk_roster_changes changes = {0};
    replace(&roster, 1, &changes);
    replace(&roster, 3, &changes);
    cr_expect_not(rk_roster_changes_since(&changes, 4).known);
    cr_expect_eq(rk_roster_changes_since(&changes, 5).count, 2);
    cr_expect(gets_roster(&roster, rk_roster_changes_since(&changes, 5), &held));
    cr_expect_not(gets_roster(&roster, rk_roster_changes_since(&changes, 6), &held));
    cr_expect_not(gets_roster(&roster, rk_roster_changes_since(&changes, 5), &no_roster));
    for (int i = 0; i < 7; i++) {
        replace(&roster, 0, &changes);
    }
    cr_expect_not(rk_roster_changes_since(&changes, 5).known, "it would outgrow the roster");
    cr_expect_eq(rk_roster_changes_since(&changes, 6).count, rk_roster_seats(&roster));
    rk_roster_changes_free(&changes);
    rk_roster_free(&roster);
    rk_roster_free(&held);
}

Test(messages, every_truncation_and_a_trailing_byte_are_refused) {
    rk_buffer messages[] = {encoded_heartbeat(), encoded_update()};
    for (size_t i = 0; i < RK_COUNT(messages); i++) {
        size_t whole = messages[i].length;
        rk_put_u8(&messages[i], 0);
        for (size_t length = 0; length <= whole + 1; length++) {
            cr_assert_eq(decodes(messages[i].data, length), length == whole, "at %zu", length);
        }
        rk_buffer_free(&messages[i]);
    }
}

Test(messages, a_damaged_byte_never_reads_out_of_bounds) {
    rk_buffer messages[] = {encoded_heartbeat(), encoded_update()};
    for (size_t i = 0; i < RK_COUNT(messages); i++) {
        size_t refused = 0;
        for (size_t at = 0; at < messages[i].length; at++) {
            messages[i].data[at] ^= 0xff;
            refused += !decodes(messages[i].data, messages[i].length);
            messages[i].data[at] ^= 0xff;
        }
        cr_expect_gt(refused, 20, "lengths, counts and enumerations are checked");
        rk_buffer_free(&messages[i]);
    }
}
