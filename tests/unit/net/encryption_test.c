/* Encrypted data links, seen and disturbed by a relay between slot 0 and slot 1. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"
#include "members.h"
#include "net/data/tls_stream.h"
#include "net/socket.h"

enum {
    LENGTH = 1000,
    LONG_TIMEOUT_MS = 10 * PATIENCE_MS
};

static struct {
    rk_listener listener;
    int to_receiver;
    pthread_t thread;
    rk_buffer captured; /* from the sender */
    size_t altered_at;
} relay;

static void set_up(void) {
    signal(SIGPIPE, SIG_IGN);
}

TestSuite(encryption, .init = set_up, .fini = members_stop, .timeout = 60);

static void *run_relay(void *unused) {
    RK_ASSERT(is_readable(relay.listener.fd, PATIENCE_MS));
    struct pollfd ends[] = {{accept(relay.listener.fd, NULL, NULL), POLLIN, 0},
                            {relay.to_receiver, POLLIN, 0}};
    for (ssize_t length = 1; length > 0 && poll(ends, 2, -1) > 0;) {
        uint8_t bytes[4096];
        int from = ends[0].revents ? 0 : 1;
        length = read(ends[from].fd, bytes, sizeof bytes);
        for (ssize_t i = 0; from == 0 && i < length; i++) {
            bytes[i] ^= relay.captured.length == relay.altered_at;
            rk_put_u8(&relay.captured, bytes[i]);
        }
        length = length > 0 ? write(ends[1 - from].fd, bytes, (size_t)length) : 0;
    }
    close(ends[0].fd);
    close(ends[1].fd);
    return unused;
}

static void start_relayed(rk_encryption sender, rk_encryption receiver, size_t altered_at) {
    encryption[0] = sender;
    encryption[1] = receiver;
    members_start(LOOPBACK, LOOPBACK, LONG_TIMEOUT_MS);
    ASSERT_OK(rk_listener_open(&relay.listener, LOOPBACK, 0, &error));
    relay.to_receiver = connect_to(rk_mesh_port(meshes[1]));
    relay.altered_at = altered_at;
    ring_roster.slots[1].member.data_port = relay.listener.port;
    members_enter();
    cr_assert_eq(pthread_create(&relay.thread, NULL, run_relay, NULL), 0);
}

/* Returns how many bytes the sender sent, and says whether a frame's payload was among them. */
static size_t stop_relayed(bool *readable) {
    members_stop();
    pthread_join(relay.thread, NULL);
    rk_listener_close(&relay.listener);
    size_t length = relay.captured.length;
    uint8_t *payload = pattern_of(16, 0);
    *readable = memmem(rk_buffer_text(&relay.captured), length, payload, 16);
    free(payload);
    rk_buffer_free(&relay.captured);
    return length;
}

Test(encryption, a_link_is_plain_only_if_neither_end_wants_more) {
    for (rk_encryption sender = 0; sender <= RK_ENCRYPT_NEVER; sender++) {
        for (rk_encryption receiver = 0; receiver <= RK_ENCRYPT_NEVER; receiver++) {
            bool readable;
            start_relayed(sender, receiver, SIZE_MAX);
            members_transfer(0, 1, LENGTH);
            cr_assert_gt(stop_relayed(&readable), LENGTH);
            cr_assert_eq(readable, sender != RK_ENCRYPT_ALWAYS && receiver != RK_ENCRYPT_ALWAYS);
        }
    }
}

Test(encryption, auto_encrypts_a_link_with_a_peer_that_is_not_on_loopback) {
    for (int never = 0; never <= 1; never++) {
        bool readable;
        start_relayed(RK_ENCRYPT_AUTO, never ? RK_ENCRYPT_NEVER : RK_ENCRYPT_AUTO, SIZE_MAX);
        /* Only slot 1 believes this, and it dials nobody. */
        rk_text_copy(ring_roster.slots[0].member.host, RK_HOST_SIZE, "192.0.2.1");
        rk_mesh_enter(meshes[1], &ring_roster, 1);
        members_transfer(0, 1, LENGTH);
        stop_relayed(&readable);
        cr_assert_eq(readable, never);
    }
    cr_assert(rk_host_is_loopback("127.9.8.7") && rk_host_is_loopback("::1"));
    cr_assert_not(rk_host_is_loopback("128.0.0.1") || rk_host_is_loopback("fd00::1"));
}

static bool is_refused(const uint8_t *payload, bool *sent) {
    *sent = *sent || rk_mesh_send(meshes[0], 1, &(rk_frame){.length = LENGTH}, payload);
    cr_assert_null(rk_mesh_peek(meshes[1], 0));
    return !members_whole();
}

Test(encryption, no_frame_comes_of_a_link_with_an_altered_byte) {
    bool readable;
    start_relayed(RK_ENCRYPT_ALWAYS, RK_ENCRYPT_NEVER, SIZE_MAX);
    members_transfer(0, 1, LENGTH);
    size_t length = stop_relayed(&readable);
    const size_t wish_for_encryption = 6;
    const size_t tls_random = RK_HELLO_SIZE + 20;
    const size_t frame_header = length - 17 - LENGTH - RK_FRAME_HEADER_SIZE;
    const size_t places[] = {wish_for_encryption, tls_random, frame_header, length - LENGTH / 2,
                             length - 1};
    uint8_t *payload = pattern_of(LENGTH, 0);
    for (size_t i = 0; i < RK_COUNT(places); i++) {
        bool sent = false;
        start_relayed(RK_ENCRYPT_ALWAYS, RK_ENCRYPT_NEVER, places[i]);
        AWAIT(is_refused(payload, &sent), members_turn(10));
        cr_assert_null(rk_mesh_peek(meshes[1], 0));
        stop_relayed(&readable);
        cr_assert_not(readable);
    }
    free(payload);
}

/* As when somebody on the path passes the hello and its answer on, and then takes over. */
Test(encryption, tls_opens_only_with_the_key_of_this_very_link) {
    const rk_link_ends ends = {EPOCH, 0, 1, 100, 101};
    rk_hello hello = rk_hello_make(link_key, &ends, true);
    rk_hello another = rk_hello_make(link_key, &ends, true);
    const rk_proof keys[] = {rk_hello_derive(&hello, link_key, RK_TLS_KEY),
                             rk_hello_derive(&hello, link_key, RK_ANSWER_ENCRYPTED),
                             rk_hello_derive(&another, link_key, RK_TLS_KEY)};
    SSL_CTX *context;
    ASSERT_OK(rk_tls_stream_context(&context, &error));
    for (size_t i = 0; i < RK_COUNT(keys); i++) {
        int pair[2];
        cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
        rk_tls_stream *streams[] = {rk_tls_stream_create(context, pair[0], true, &keys[i]),
                                    rk_tls_stream_create(context, pair[1], false, &keys[0])};
        bool opened[2] = {false, false};
        rk_error error;
        for (int turn = 0; turn < 4; turn++) {
            opened[turn % 2] = rk_tls_stream_handshake(streams[turn % 2], &error) == RK_FLOW_DONE;
        }
        for (int end = 0; end < 2; end++) {
            cr_assert_eq(opened[end], i == 0);
            rk_tls_stream_destroy(streams[end]);
            close(pair[end]);
        }
    }
    SSL_CTX_free(context);
}

Test(encryption, a_link_outlasts_its_first_traffic_key) {
    encryption[0] = RK_ENCRYPT_ALWAYS;
    members_start(LOOPBACK, LOOPBACK, LONG_TIMEOUT_MS);
    members_transfer(0, 1, RK_TLS_REKEY_BYTES + RK_FLOW_LIMIT);
    members_transfer(0, 1, 10);
    cr_assert(members_whole());
}
