#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "members.h"
#include "net/data/pending_accepts.h"
#include "net/data/receiver.h"

enum {
    SHORT_TIMEOUT_MS = 300,
    LONG_TIMEOUT_MS = 10 * PATIENCE_MS,
    LARGE = 24 * 1024 * 1024 /* more than two sockets can buffer */
};

static const rk_frame empty = {0};
static const rk_link_ends from_0_to_1 = {EPOCH, 0, 1, 100, 101};

static void set_up(void) {
    members_start(LOOPBACK, LOOPBACK, LONG_TIMEOUT_MS);
}

static void restart(const char *host, int64_t timeout_ms) {
    members_stop();
    members_start(host, host, timeout_ms);
}

TestSuite(mesh, .init = set_up, .fini = members_stop, .timeout = 60);

static void set_up_encrypted(void) {
    signal(SIGPIPE, SIG_IGN);
    encryption[0] = encryption[1] = RK_ENCRYPT_ALWAYS;
    set_up();
}

TestSuite(encrypted_mesh, .init = set_up_encrypted, .fini = members_stop, .timeout = 60);

#define PLAIN_AND_ENCRYPTED(name)                                                                  \
    static void name(void);                                                                        \
    Test(mesh, name) {                                                                             \
        name();                                                                                    \
    }                                                                                              \
    Test(encrypted_mesh, name) {                                                                   \
        name();                                                                                    \
    }                                                                                              \
    static void name(void)

static void await_broken(int slot, const char *cause) {
    rk_error why;
    AWAIT(rk_mesh_broken(meshes[slot], &why) == 1 - slot, members_turn(PATIENCE_MS));
    ASSERT_CONTAINS(why.text, cause);
}

static void assert_send_fails(const char *cause) {
    cr_assert_not(rk_mesh_send(meshes[0], 1, &empty, NULL));
    await_broken(0, cause);
    cr_assert_not(rk_mesh_send(meshes[0], 1, &empty, NULL));
}

static void write_all(int fd, const void *bytes, size_t length) {
    cr_assert_eq(send(fd, bytes, length, MSG_NOSIGNAL), (ssize_t)length);
}

static void write_empty_frame(int fd, uint64_t epoch) {
    rk_buffer header = {0};
    rk_put_frame(&header, epoch, &empty);
    (void)send(fd, header.data, header.length, MSG_NOSIGNAL);
    rk_buffer_free(&header);
}

static int dial_slot_1(const rk_hello *hello) {
    int fd = connect_to(rk_mesh_port(meshes[1]));
    write_all(fd, hello->bytes, RK_HELLO_SIZE);
    return fd;
}

static void assert_refused(const rk_hello *hello) {
    int fd = dial_slot_1(hello);
    write_empty_frame(fd, EPOCH);
    AWAIT(is_readable(fd, 0), members_turn(10));
    cr_assert(is_closed(fd), "it got an answer");
    cr_assert_null(rk_mesh_peek(meshes[1], 0));
    cr_assert(members_whole());
    close(fd);
}

static void point_slot_1_at(uint16_t port) {
    ring_roster.slots[1].member.data_port = port;
    members_enter();
}

PLAIN_AND_ENCRYPTED(carries_frames_of_all_sizes_both_ways) {
    const size_t edges[] = {1, RK_READ_AHEAD_SIZE - RK_FRAME_HEADER_SIZE, RK_READ_AHEAD_SIZE,
                            RK_FLOW_LIMIT, RK_FLOW_LIMIT + RK_READ_AHEAD_SIZE};
    for (size_t i = 0; i < RK_COUNT(edges); i++) {
        for (size_t length = edges[i] - 1; length <= edges[i] + 1; length++) {
            members_transfer(0, 1, length);
            members_transfer(1, 0, length);
        }
    }
    members_transfer(0, 1, LARGE);
    cr_assert(members_whole());
}

Test(mesh, works_over_ipv6) {
    skip_without_ipv6();
    restart(LOOPBACK_V6, LONG_TIMEOUT_MS);
    members_transfer(0, 1, 100000);
}

typedef struct {
    uint8_t *bytes;
    uint8_t arrived[1000];
    uint64_t sent;
    uint64_t received;
} burst;

static bool has_passed(burst *self, uint64_t count) {
    for (; self->sent < count; self->sent++) {
        rk_frame frame = {.position = self->sent, .length = self->sent * 37 % sizeof self->arrived};
        if (!rk_mesh_send(meshes[0], 1, &frame, self->bytes + self->sent)) {
            break;
        }
    }
    const rk_frame *frame = NULL;
    while ((frame = rk_mesh_peek(meshes[1], 0)) && rk_mesh_receive(meshes[1], 0, self->arrived)) {
        RK_ASSERT(frame->position == self->received);
        RK_ASSERT(memcmp(self->arrived, self->bytes + self->received, frame->length) == 0);
        self->received++;
    }
    return self->received == count;
}

PLAIN_AND_ENCRYPTED(keeps_a_burst_of_small_frames_in_order) {
    const uint64_t count = 30000;
    burst self = {.bytes = pattern_of(count + sizeof self.arrived, 0)};
    AWAIT(has_passed(&self, count), members_turn(PATIENCE_MS));
    free(self.bytes);
}

PLAIN_AND_ENCRYPTED(is_quiet_while_frames_lie_unread) {
    members_transfer(0, 1, 0);
    cr_assert(rk_mesh_send(meshes[0], 1, &empty, NULL));
    cr_assert(is_readable(rk_mesh_fd(meshes[1]), PATIENCE_MS));
    members_turn(0);
    cr_assert_not(is_readable(rk_mesh_fd(meshes[0]), 20));
    cr_assert_not(is_readable(rk_mesh_fd(meshes[1]), 20));
    cr_assert_not_null(rk_mesh_peek(meshes[1], 0));
}

PLAIN_AND_ENCRYPTED(waits_for_a_reader_that_is_slower_than_the_timeout) {
    restart(LOOPBACK, 2000);
    members_transfer(0, 1, 0);
    uint8_t *payload = rk_allocate(LARGE, 1);
    uint8_t *arrived = rk_allocate(LARGE, 1);
    rk_frame frame = {.length = LARGE};
    bool sent = false;
    KEEP_ON(4500, (sent = sent || rk_mesh_send(meshes[0], 1, &frame, payload), members_turn(100)));
    cr_assert_not(sent);
    cr_assert_not_null(rk_mesh_peek(meshes[1], 0));
    AWAIT(rk_mesh_receive(meshes[1], 0, arrived),
          (sent = sent || rk_mesh_send(meshes[0], 1, &frame, payload), members_turn(100)));
    cr_assert(members_whole());
    free(payload);
    free(arrived);
}

PLAIN_AND_ENCRYPTED(notices_a_closed_sender_and_keeps_what_it_sent) {
    members_transfer(0, 1, 0);
    cr_assert(rk_mesh_send(meshes[0], 1, &(rk_frame){.length = 4}, "bye"));
    rk_mesh_close(meshes[0]);
    meshes[0] = NULL;
    await_broken(1, "from slot 0 at 127.0.0.1: the peer closed");
    char last[4];
    cr_assert(rk_mesh_peek(meshes[1], 0) && rk_mesh_receive(meshes[1], 0, last));
    cr_assert_str_eq(last, "bye");
    cr_assert_null(rk_mesh_peek(meshes[1], 0));
    members_turn(0);
    cr_assert_not(is_readable(rk_mesh_fd(meshes[1]), 20));
}

PLAIN_AND_ENCRYPTED(notices_a_closed_receiver_without_sending) {
    members_transfer(0, 1, 0);
    rk_mesh_close(meshes[1]);
    meshes[1] = NULL;
    await_broken(0, "to slot 1");
}

PLAIN_AND_ENCRYPTED(forgets_frames_and_failures_in_a_new_epoch) {
    members_transfer(0, 1, 10);
    int inheritable = 0;
    int descriptors = count_descriptors(&inheritable);
    for (int i = 0; i < 20; i++) {
        cr_assert(rk_mesh_send(meshes[0], 1, &empty, NULL));
        ring_roster.epoch++;
        rk_mesh_enter(meshes[0], &ring_roster, 0);
        await_broken(1, "reset");
        rk_mesh_enter(meshes[1], &ring_roster, 1);
        cr_assert(members_whole());
        members_transfer(0, 1, 10);
    }
    cr_assert_eq(count_descriptors(&inheritable), descriptors);
}

Test(mesh, leaks_no_descriptor_to_programs_or_after_closing) {
    members_stop();
    int inheritable_before = 0;
    int inheritable = 0;
    int before = count_descriptors(&inheritable_before);
    set_up();
    members_transfer(0, 1, 0);
    cr_assert_gt(count_descriptors(&inheritable), before);
    cr_assert_eq(inheritable, inheritable_before);
    members_stop();
    cr_assert_eq(count_descriptors(&inheritable), before);
}

Test(mesh, reports_a_refused_dial) {
    int holder = -1;
    point_slot_1_at(refusing_port(&holder));
    assert_send_fails("refused");
    close(holder);
}

Test(mesh, reports_a_dial_to_an_empty_slot) {
    ring_roster.slots[1].member = (rk_identity){0};
    members_enter();
    assert_send_fails("the slot is empty");
}

Test(mesh, reports_a_dial_that_gets_no_answer) {
    restart(LOOPBACK, SHORT_TIMEOUT_MS);
    rk_listener mute;
    ASSERT_OK(rk_listener_open(&mute, LOOPBACK, 0, &error));
    point_slot_1_at(mute.port);
    assert_send_fails("no answer came in 3s");
    rk_listener_close(&mute);
}

Test(mesh, reports_a_dial_to_a_member_that_has_moved_on) {
    ring_roster.epoch++;
    rk_mesh_enter(meshes[1], &ring_roster, 1);
    assert_send_fails("turned down");
    cr_assert_eq(rk_mesh_broken(meshes[1], NULL), RK_NO_SLOT);

    rk_mesh_enter(meshes[0], &ring_roster, 0);
    rk_mesh_enter(meshes[1], &ring_roster, RK_NO_SLOT);
    assert_send_fails("turned down");
}

Test(mesh, sends_no_frame_to_an_outsider_at_the_address_of_a_peer) {
    rk_listener outsider;
    ASSERT_OK(rk_listener_open(&outsider, LOOPBACK, 0, &error));
    point_slot_1_at(outsider.port);
    cr_assert_not(rk_mesh_send(meshes[0], 1, &empty, NULL));
    cr_assert(is_readable(outsider.fd, PATIENCE_MS));
    int fd = rk_listener_accept(&outsider);
    AWAIT(is_readable(fd, 0), members_turn(10));
    cr_assert_not(rk_mesh_send(meshes[0], 1, &empty, NULL));
    uint8_t heard[2 * RK_HELLO_SIZE];
    cr_assert_eq(recv(fd, heard, sizeof heard, 0), RK_HELLO_SIZE);
    write_all(fd, heard + RK_HELLO_SIZE - RK_PROOF_SIZE, RK_PROOF_SIZE);
    assert_send_fails("did not prove");
    cr_assert_leq(recv(fd, heard, sizeof heard, 0), 0);
    close(fd);
    rk_listener_close(&outsider);
}

Test(mesh, refuses_a_hello_for_other_ends_or_with_another_key) {
    const rk_link_ends wrong[] = {
        {EPOCH - 1, 0, 1, 100, 101}, {EPOCH + 1, 0, 1, 100, 101},      {EPOCH, 0, 0, 100, 101},
        {EPOCH, 0, 1, 99, 101},      {EPOCH, UINT32_MAX, 1, 100, 101}, {EPOCH, 0, 1, 100, 99},
    };
    for (size_t i = 0; i < RK_COUNT(wrong); i++) {
        rk_hello hello = rk_hello_make(link_key, &wrong[i], false);
        assert_refused(&hello);
    }
    const uint8_t other_key[RK_LINK_KEY_SIZE] = {9};
    rk_hello hello = rk_hello_make(other_key, &from_0_to_1, false);
    assert_refused(&hello);
    members_transfer(0, 1, 10);
}

Test(mesh, refuses_a_hello_with_any_byte_changed_the_version_included) {
    for (size_t i = 0; i < RK_HELLO_SIZE; i++) {
        rk_hello hello = rk_hello_make(link_key, &from_0_to_1, false);
        hello.bytes[i] ^= 2;
        assert_refused(&hello);
    }
    members_transfer(0, 1, 10);
}

Test(mesh, refuses_a_second_link_from_a_slot) {
    members_transfer(0, 1, 10);
    rk_hello hello = rk_hello_make(link_key, &from_0_to_1, false);
    assert_refused(&hello);
    members_transfer(0, 1, 10);
}

Test(mesh, takes_a_hello_in_pieces_and_breaks_on_a_frame_of_another_epoch) {
    rk_hello hello = rk_hello_make(link_key, &from_0_to_1, false);
    int fd = connect_to(rk_mesh_port(meshes[1]));
    write_all(fd, hello.bytes, 10);
    KEEP_ON(20, members_turn(10));
    write_all(fd, hello.bytes + 10, RK_HELLO_SIZE - 10);
    write_empty_frame(fd, EPOCH);
    write_empty_frame(fd, EPOCH - 1);
    write_empty_frame(fd, EPOCH);
    AWAIT(rk_mesh_peek(meshes[1], 0), members_turn(PATIENCE_MS));
    cr_assert(rk_mesh_receive(meshes[1], 0, NULL));
    AWAIT(rk_mesh_peek(meshes[1], 0) || !members_whole(), members_turn(PATIENCE_MS));
    await_broken(1, "a frame of epoch 6 came in epoch 7");
    cr_assert_null(rk_mesh_peek(meshes[1], 0));
    close(fd);
}

Test(mesh, admits_a_peer_among_many_outsiders) {
    int outsiders[3 * RK_MAX_PENDING_ACCEPTS];
    int inheritable = 0;
    int before = count_descriptors(&inheritable);
    /* The peer has connected, but is too busy to say hello until the others have come. */
    cr_assert_not(rk_mesh_send(meshes[0], 1, &empty, NULL));
    for (size_t i = 0; i < RK_COUNT(outsiders); i++) {
        outsiders[i] = connect_to(rk_mesh_port(meshes[1]));
        write_all(outsiders[i], "?", 1);
        rk_mesh_service(meshes[1]);
    }
    members_transfer(0, 1, 10);
    cr_assert(members_whole());
    int held = count_descriptors(&inheritable) - before - (int)RK_COUNT(outsiders) - 2;
    cr_assert_leq(held, RK_MAX_PENDING_ACCEPTS);
    for (size_t i = 0; i < RK_COUNT(outsiders); i++) {
        close(outsiders[i]);
    }
}

Test(mesh, drops_an_outsider_that_lingers) {
    restart(LOOPBACK, SHORT_TIMEOUT_MS);
    int silent = connect_to(rk_mesh_port(meshes[1]));
    int partial = connect_to(rk_mesh_port(meshes[1]));
    write_all(partial, "?", 1);
    AWAIT(is_closed(partial), members_turn(50));
    AWAIT(is_closed(silent), members_turn(50));
    cr_assert(members_whole());
    close(silent);
    close(partial);
}

PLAIN_AND_ENCRYPTED(a_side_link_is_not_held_up_by_an_unread_frame) {
    const rk_frame aside = {.position = 7};
    uint32_t to_1 = rk_mesh_side_link(meshes[0], 1);
    uint32_t from_0 = rk_mesh_side_link(meshes[1], 0);
    AWAIT(rk_mesh_send(meshes[0], 1, &empty, NULL), members_turn(10));
    AWAIT(rk_mesh_send(meshes[0], to_1, &aside, NULL), members_turn(10));
    AWAIT(rk_mesh_peek(meshes[1], from_0) && rk_mesh_peek(meshes[1], 0), members_turn(10));
    cr_expect_eq(rk_mesh_peek(meshes[1], from_0)->position, 7);
    cr_expect_eq(rk_mesh_peek(meshes[1], 0)->position, 0);
    size_t count;
    const uint32_t *callers = rk_mesh_side_callers(meshes[1], &count);
    cr_assert_eq(count, 1);
    cr_expect_eq(callers[0], 0);
}
