/* Pages that were sent without a copy, and the calls that must leave them unchanged. */
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "members.h"
#include "shm/file.h"
#include "world/world_call.h"

enum {
    LARGE = 24 * 1024 * 1024, /* more than two sockets can buffer */
    BUFFERED = 96 * 1024,     /* goes round the ring, and fits in the sockets */
    MEMORY = 64 * 1024 * 1024,
    ROOT = 0,
    READER = 1
};

static int file;
static uint8_t *mapped;
static uint8_t *pattern;

static void set_up(void) {
    signal(SIGPIPE, SIG_IGN);
    members_start(LOOPBACK, LOOPBACK, (int64_t)10 * PATIENCE_MS);
    ASSERT_OK(rk_shared_file_create("input", LARGE, &file, &mapped, &error));
    pattern = pattern_of(LARGE, 1);
    memcpy(mapped, pattern, LARGE);
}

static void clean_up(void) {
    members_stop();
    free(pattern);
}

TestSuite(zero_copy, .init = set_up, .fini = clean_up, .timeout = 60);

static bool has_arrived(rk_payload payload, size_t length, bool *sent, uint8_t *place) {
    *sent = *sent || rk_mesh_send_zero_copy(meshes[0], 1, &(rk_frame){.length = length}, payload);
    return rk_mesh_peek(meshes[1], 0) && rk_mesh_receive(meshes[1], 0, place);
}

static void assert_arrives(rk_payload payload, const uint8_t *expected, size_t length) {
    uint8_t *place = rk_allocate(length, 1);
    bool sent = false;
    AWAIT(has_arrived(payload, length, &sent, place), members_turn(PATIENCE_MS));
    cr_assert_eq(memcmp(place, expected, length), 0);
    free(place);
}

Test(zero_copy, a_large_payload_comes_from_its_file) {
    uint8_t *zeros = rk_allocate(LARGE, 1);
    assert_arrives((rk_payload){zeros, file, 5}, pattern + 5, LARGE - 5);
    members_transfer(0, 1, 10);
    free(zeros);
}

Test(zero_copy, it_is_copied_where_the_kernel_refuses) {
    assert_arrives((rk_payload){pattern, eventfd(0, 0), 0}, pattern, LARGE);
    cr_assert(members_whole());
}

Test(zero_copy, what_was_sent_on_a_link_that_is_reset_is_not_received) {
    members_transfer(0, 1, 0);
    rk_frame frame = {.length = RK_MIN_ZERO_COPY};
    AWAIT(rk_mesh_send_zero_copy(meshes[0], 1, &frame, (rk_payload){mapped, file, 0}),
          members_turn(10));
    AWAIT(rk_mesh_peek(meshes[1], 0), members_turn(PATIENCE_MS));
    rk_mesh_enter(meshes[0], &ring_roster, RK_NO_SLOT);
    AWAIT(rk_mesh_broken(meshes[1], NULL) == 0, members_turn(PATIENCE_MS));
    for (int attempt = 0; attempt < 3; attempt++) {
        cr_assert_not(rk_mesh_receive(meshes[1], 0, pattern));
    }
}

static struct {
    rk_recovery recovery;
    rk_journal journal;
    rk_world_call call;
} sides[MEMBERS];

static void start_broadcast(int slot) {
    rk_recovery *recovery = &sides[slot].recovery;
    rk_recovery_init(recovery, 1);
    recovery->slot = slot;
    recovery->workers = MEMBERS;
    recovery->processes = 1;
    recovery->mode = RK_LIVE;
    recovery->contributors = rk_slot_set_first(MEMBERS);
    ASSERT_OK(rk_journal_open(&sides[slot].journal, recovery, MEMORY, &error));
    rk_world_call_init(&sides[slot].call, &sides[slot].journal, recovery, meshes[slot],
                       &ring_roster);
    rk_world_call_enter_epoch(&sides[slot].call);
    rk_request request = {
        .signature = {.kind = RK_CALL_BROADCAST, .type = REKNIT_UINT8, .count = BUFFERED},
        .input.length = slot == ROOT ? BUFFERED : 0};
    rk_local_input part = {&request, mapped, file};
    ASSERT_OK(rk_world_call_start(&sides[slot].call, &part, 0, (rk_message_count){0}, &error));
}

static void start_both(void) {
    members_transfer(ROOT, READER, 0);
    members_transfer(READER, ROOT, 0);
    start_broadcast(ROOT);
    start_broadcast(READER);
}

static bool completes(int slot) {
    bool moved = false;
    ASSERT_OK(rk_world_call_drive(&sides[slot].call, &moved, &error));
    return !sides[slot].recovery.in_flight;
}

/* The root is evicted, and reuses all that it can, before the reader has read a byte. */
static void assert_reader_is_unharmed(void) {
    rk_journal *journal = &sides[ROOT].journal;
    rk_recovery_init(&sides[ROOT].recovery, 2);
    rk_world_call_abandon(&sides[ROOT].call);
    rk_journal_trim(journal);
    rk_span reused;
    cr_assert(rk_arena_alloc(&journal->arena, BUFFERED, &reused));
    memset(rk_journal_bytes(journal, reused), 0, BUFFERED);
    memset(mapped, 0, BUFFERED);

    AWAIT(completes(READER), members_turn(PATIENCE_MS));
    const rk_entry *entry = rk_journal_entry(&sides[READER].journal, 0);
    cr_assert_eq(memcmp(rk_journal_bytes(&sides[READER].journal, entry->span), pattern, BUFFERED),
                 0);

    rk_world_call_unpin(&sides[ROOT].call);
    cr_assert_eq(rk_arena_used(&journal->arena), BUFFERED);
}

Test(zero_copy, a_completed_result_outlasts_its_journal) {
    start_both();
    cr_assert_not(completes(READER));
    AWAIT(completes(ROOT), members_turn(PATIENCE_MS));
    assert_reader_is_unharmed();
}

Test(zero_copy, an_abandoned_result_is_not_reused) {
    start_both();
    cr_assert_not(completes(ROOT));
    assert_reader_is_unharmed();
}
