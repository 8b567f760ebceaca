#include "net/control/control.h"

#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <libwebsockets.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "net/socket.h"
#include "net/tls.h"
#include "support.h"

typedef struct {
    rk_control *control;
    bool echoes;
    bool hangs_up_on_message;
    uint16_t redials;
    size_t messages;
    uint64_t message_link;
    rk_buffer received; /* each message, with its length before it */
    size_t closures;
    uint64_t closed_link;
} node;

static rk_credentials job;
static rk_credentials other_job;
static node client;
static node server;

static void put_message(rk_buffer *buffer, const void *bytes, size_t length) {
    rk_put_u64(buffer, length);
    rk_put_bytes(buffer, bytes, length);
}

static void on_message(void *context, uint64_t link, const uint8_t *bytes, size_t length) {
    node *self = context;
    self->messages++;
    self->message_link = link;
    put_message(&self->received, bytes, length);
    if (self->echoes) {
        rk_control_send(self->control, link, bytes, length);
    }
    if (self->hangs_up_on_message) {
        rk_control_hang_up(self->control, link);
    }
}

static void on_closed(void *context, uint64_t link) {
    node *self = context;
    self->closures++;
    self->closed_link = link;
    if (self->redials) {
        rk_control_dial(self->control, LOOPBACK, self->redials);
    }
}

static reknit_status try_start(node *self, const char *host, uint16_t port,
                               const rk_credentials *credentials, rk_error *error) {
    rk_control_options options = {host, port, 16, credentials, self, on_message, on_closed};
    return rk_control_open(&options, &self->control, error);
}

static void stop(node *self) {
    rk_control_close(self->control);
    rk_buffer_free(&self->received);
    *self = (node){0};
}

static void start(node *self, const char *host, const rk_credentials *credentials) {
    stop(self);
    ASSERT_OK(try_start(self, host, 0, credentials, &error));
}

static void set_up(void) {
    ASSERT_OK(rk_credentials_create(&job, &error));
    ASSERT_OK(rk_credentials_create(&other_job, &error));
    start(&client, LOOPBACK, &job);
    start(&server, LOOPBACK, &job);
}

static void tear_down(void) {
    stop(&client);
    stop(&server);
    rk_credentials_free(&job);
    rk_credentials_free(&other_job);
}

TestSuite(control, .init = set_up, .fini = tear_down, .timeout = 60);

static void turn(void) {
    rk_control_service(client.control, 1);
    if (server.control) {
        rk_control_service(server.control, 1);
    }
}

static uint64_t greet(const char *host, uint16_t port) {
    uint64_t link = rk_control_dial(client.control, host, port);
    rk_control_send(client.control, link, "hello", 5);
    return link;
}

static uint64_t open_link(const char *host) {
    size_t before = server.messages;
    uint64_t link = greet(host, rk_control_port(server.control));
    AWAIT(server.messages > before, turn());
    return link;
}

static void assert_link_fails(uint64_t link) {
    cr_assert_neq(client.closed_link, link, "a handler ran outside the service call");
    AWAIT(client.closed_link == link, turn());
}

static void assert_same(const rk_buffer *a, const rk_buffer *b) {
    cr_assert_eq(a->length, b->length);
    cr_assert_eq(memcmp(a->data, b->data, a->length), 0);
}

Test(control, carries_messages_of_all_sizes_in_order_both_ways) {
    const size_t sizes[] = {
        0, 1, 125, 126, 4095, 4096, 4097, 8192, 65535, 65536, 0, RK_MAX_CONTROL_MESSAGE, 3};
    server.echoes = true;
    uint64_t link = rk_control_dial(client.control, LOOPBACK, rk_control_port(server.control));
    rk_buffer sent = {0};
    for (unsigned i = 0; i < RK_COUNT(sizes); i++) {
        uint8_t *bytes = pattern_of(sizes[i], i);
        rk_control_send(client.control, link, bytes, sizes[i]);
        put_message(&sent, bytes, sizes[i]);
        free(bytes);
    }
    AWAIT(client.messages == RK_COUNT(sizes), turn());
    assert_same(&server.received, &sent);
    assert_same(&client.received, &sent);
    cr_assert_eq(client.message_link, link);
    cr_assert_eq(client.closures + server.closures, 0);
    rk_buffer_free(&sent);
}

Test(control, loses_nothing_when_both_ends_are_backed_up) {
    uint64_t link = open_link(LOOPBACK);
    rk_buffer sent = {0};
    rk_buffer_clear(&server.received);
    uint8_t *bytes = pattern_of(RK_MAX_CONTROL_MESSAGE, 0);
    for (size_t i = 0; i < 5; i++) {
        rk_control_send(client.control, link, bytes + i, RK_MAX_CONTROL_MESSAGE - i);
        rk_control_send(server.control, server.message_link, bytes + i, RK_MAX_CONTROL_MESSAGE - i);
        put_message(&sent, bytes + i, RK_MAX_CONTROL_MESSAGE - i);
    }
    KEEP_ON(300, rk_control_service(client.control, 10));
    AWAIT(server.messages == 6 && client.messages == 5,
          (rk_control_service(client.control, 0), rk_control_service(server.control, 1)));
    assert_same(&server.received, &sent);
    assert_same(&client.received, &sent);
    free(bytes);
    rk_buffer_free(&sent);
}

Test(control, works_over_ipv6) {
#ifndef LWS_WITH_IPV6
    cr_skip_test("this libwebsockets was built without IPv6");
#endif
    skip_without_ipv6();
    start(&server, LOOPBACK_V6, &job);
    open_link(LOOPBACK_V6);
}

Test(control, listens_only_on_its_host) {
    start(&server, "127.0.0.2", &job);
    assert_link_fails(greet("127.0.0.3", rk_control_port(server.control)));
    open_link("127.0.0.2");
}

Test(control, serves_many_links_at_once) {
    const size_t count = RK_MAX_HANDSHAKES + 20; /* as members wait their turn */
    server.echoes = true;
    for (size_t i = 1; i <= count; i++) {
        cr_assert_eq(greet(LOOPBACK, rk_control_port(server.control)), i);
    }
    AWAIT(client.messages == count, turn());
    stop(&server);
    AWAIT(client.closures == count, turn());
}

Test(control, says_why_it_cannot_listen) {
    node second = {0};
    rk_error error;
    cr_assert_eq(try_start(&second, LOOPBACK, rk_control_port(server.control), &job, &error),
                 REKNIT_SYSTEM);
    ASSERT_CONTAINS(error.text, "in use");
    cr_assert_eq(try_start(&second, "localhost", 0, &job, &error), REKNIT_INVALID);
    ASSERT_CONTAINS(error.text, "not an IPv4 or IPv6 address");
}

Test(control, restarts_on_the_same_port) {
    uint16_t port = rk_control_port(server.control);
    uint64_t link = open_link(LOOPBACK);
    stop(&server);
    assert_link_fails(link);
    ASSERT_OK(try_start(&server, LOOPBACK, port, &job, &error));
    open_link(LOOPBACK);
}

Test(control, reports_a_refused_dial_and_a_bad_address) {
    int holder = -1;
    assert_link_fails(greet(LOOPBACK, refusing_port(&holder)));
    assert_link_fails(greet("not an address", 1));
    cr_assert_eq(client.closures, 2);
    close(holder);
}

Test(control, lets_a_handler_dial_again) {
    int holder = -1;
    client.redials = refusing_port(&holder);
    greet(LOOPBACK, client.redials);
    AWAIT(client.closures >= 20, rk_control_service(client.control, PATIENCE_MS));
    close(holder);
}

Test(control, drops_handshakes_that_stall_but_not_idle_links) {
    uint64_t idle = open_link(LOOPBACK);
    rk_listener mute;
    ASSERT_OK(rk_listener_open(&mute, LOOPBACK, 0, &error));
    int caller = connect_to(rk_control_port(server.control));
    assert_link_fails(greet(LOOPBACK, mute.port));
    AWAIT(is_closed(caller), turn());
    rk_control_send(client.control, idle, "still", 5);
    AWAIT(server.messages == 2, turn());
    cr_assert_eq(client.closures, 1);
    cr_assert_eq(server.closures, 0);
    close(caller);
    rk_listener_close(&mute);
}

Test(control, hanging_up_sends_what_is_queued_and_tells_only_the_peer) {
    server.echoes = true;
    server.hangs_up_on_message = true;
    uint64_t link = greet(LOOPBACK, rk_control_port(server.control));
    rk_control_send(client.control, link, "unheard", 7);
    assert_link_fails(link);
    rk_control_send(client.control, link, "ignored", 7);
    rk_control_hang_up(client.control, link);
    KEEP_ON(50, turn());
    cr_assert_eq(client.messages, 1);
    cr_assert_eq(client.closures, 1);
    cr_assert_eq(server.messages, 1);
    cr_assert_eq(server.closures, 0);
}

Test(control, can_hang_up_at_any_stage_of_opening) {
    for (int turns = 0; turns < 10; turns++) {
        uint64_t link = greet(LOOPBACK, rk_control_port(server.control));
        for (int i = 0; i < turns; i++) {
            turn();
        }
        rk_control_hang_up(client.control, link);
    }
    uint64_t link = open_link(LOOPBACK);
    rk_control_hang_up(client.control, link);
    AWAIT(server.closures > 0 && server.closures >= server.messages, turn());
    cr_assert_eq(client.closures, 0);
}

Test(control, closing_sends_what_is_queued) {
    open_link(LOOPBACK);
    rk_control_send(server.control, server.message_link, "bye", 3);
    stop(&server);
    AWAIT(client.closures == 1, turn());
    cr_assert_eq(client.messages, 1);
}

Test(control, ends_a_link_with_too_much_to_send, .init = cr_redirect_stderr) {
    uint8_t *bytes = pattern_of(RK_MAX_CONTROL_MESSAGE + 1, 0);
    uint64_t link = open_link(LOOPBACK);
    rk_control_send(client.control, link, bytes, RK_MAX_CONTROL_MESSAGE + 1);
    assert_link_fails(link);
    link = open_link(LOOPBACK);
    for (int i = 0; i < 9; i++) {
        rk_control_send(client.control, link, bytes, RK_MAX_CONTROL_MESSAGE);
    }
    assert_link_fails(link);
    AWAIT(server.closures == 2, turn());
    cr_assert_eq(server.messages, 2);
    free(bytes);
}

Test(control, ignores_proxy_variables) {
    rk_listener proxy;
    ASSERT_OK(rk_listener_open(&proxy, LOOPBACK, 0, &error));
    char url[64];
    (void)snprintf(url, sizeof url, "http://%s:%u", LOOPBACK, proxy.port);
    const char *names[] = {"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy"};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        setenv(names[i], url, 1);
    }
    start(&client, LOOPBACK, &job);
    open_link(LOOPBACK);
    cr_assert_not(is_readable(proxy.fd, 0));
    rk_listener_close(&proxy);
}

Test(control, leaks_no_descriptor_to_programs_or_after_closing) {
    stop(&client);
    stop(&server);
    int inheritable_before = 0;
    int inheritable = 0;
    int before = count_descriptors(&inheritable_before);
    start(&client, LOOPBACK, &job);
    start(&server, LOOPBACK, &job);
    open_link(LOOPBACK);
    cr_assert_gt(count_descriptors(&inheritable), before);
    cr_assert_eq(inheritable, inheritable_before);
    stop(&client);
    stop(&server);
    cr_assert_eq(count_descriptors(&inheritable), before);
}

Test(control, sleeps_while_idle) {
    open_link(LOOPBACK);
    clock_t before = clock();
    KEEP_ON(500, rk_control_service(client.control, 100));
    KEEP_ON(500, rk_control_service(server.control, 100));
    cr_assert_lt(clock() - before, CLOCKS_PER_SEC / 10);
}

static void *wake_soon(void *control) {
    rk_sleep_ms(50);
    rk_control_wake(control);
    return NULL;
}

Test(control, is_woken_from_another_thread) {
    KEEP_ON(20, turn());
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, wake_soon, client.control), 0);
    int64_t started = rk_now_ms();
    rk_control_service(client.control, PATIENCE_MS);
    cr_assert_lt(rk_now_ms() - started, PATIENCE_MS);
    pthread_join(thread, NULL);
}

static bool has_ended(int fd) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, 0) == 1;
}

/* A member's first bytes are sent many times over, so that all these handshakes stall. */
Test(control, lets_members_wait_for_a_handshake_and_sends_other_clients_away) {
    enum {
        COUNT = RK_MAX_HANDSHAKES + 20
    };
    rk_listener listener;
    ASSERT_OK(rk_listener_open(&listener, LOOPBACK, 0, &error));
    greet(LOOPBACK, listener.port);
    AWAIT(is_readable(listener.fd, 0), turn());
    int dialled = rk_listener_accept(&listener);
    AWAIT(is_readable(dialled, 0), turn());
    uint8_t hello[2048];
    ssize_t length = read(dialled, hello, sizeof hello);
    for (int member = 0; member <= 1; member++) {
        start(&server, LOOPBACK, member ? &job : &other_job);
        int fds[COUNT];
        for (int i = 0; i < COUNT; i++) {
            fds[i] = connect_to(rk_control_port(server.control));
            cr_assert_eq(write(fds[i], hello, (size_t)length), length);
        }
        if (member) {
            AWAIT(is_readable(fds[RK_MAX_HANDSHAKES - 1], 0), turn());
            KEEP_ON(50, turn());
            cr_assert_not(has_ended(fds[0]) || is_readable(fds[RK_MAX_HANDSHAKES], 0));
            shutdown(fds[0], SHUT_RDWR);
            AWAIT(is_readable(fds[RK_MAX_HANDSHAKES], 0), turn());
            cr_assert_not(has_ended(fds[RK_MAX_HANDSHAKES]), "it timed out");
        } else {
            AWAIT(is_readable(fds[COUNT - 1], 0), turn());
            AWAIT(has_ended(fds[0]), turn());
            cr_assert_not(has_ended(fds[COUNT - 1]), "all timed out");
        }
        for (int i = 0; i < COUNT; i++) {
            close(fds[i]);
        }
    }
    close(dialled);
    rk_listener_close(&listener);
}

Test(control, refuses_another_job) {
    start(&server, LOOPBACK, &other_job);
    assert_link_fails(greet(LOOPBACK, rk_control_port(server.control)));
    cr_assert_eq(server.messages + server.closures, 0);
}

/* A TLS end made by hand, which trusts anyone, so that only the product can do the refusing. */
typedef struct {
    SSL *tls;
    int fd;
    bool ended;
    rk_buffer heard;
} outsider;

static int trust_anyone(X509_STORE_CTX *chain, void *unused) {
    (void)chain;
    (void)unused;
    return 1;
}

static outsider outsider_on(int fd, const rk_credentials *credentials) {
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (credentials) {
        ASSERT_OK(rk_tls_configure(context, credentials, &error));
    }
    SSL_CTX_set_cert_verify_callback(context, trust_anyone, NULL);
    outsider self = {.tls = SSL_new(context), .fd = fd};
    SSL_CTX_free(context);
    cr_assert(BIO_socket_nbio(fd, 1) && SSL_set_fd(self.tls, fd));
    return self;
}

static void outsider_free(outsider *self) {
    SSL_free(self->tls);
    close(self->fd);
    rk_buffer_free(&self->heard);
}

static void note_failure(outsider *self, int result) {
    int cause = SSL_get_error(self->tls, result);
    self->ended |= result <= 0 && cause != SSL_ERROR_WANT_READ && cause != SSL_ERROR_WANT_WRITE;
}

static bool outsider_wrote(outsider *self, const void *bytes, size_t length) {
    int result = SSL_write(self->tls, bytes, (int)length);
    note_failure(self, result);
    return result > 0 || self->ended;
}

/* True once it has heard the end of HTTP headers, or the connection has ended. */
static bool outsider_heard(outsider *self) {
    char bytes[1024];
    int result = SSL_read(self->tls, bytes, sizeof bytes);
    note_failure(self, result);
    rk_put_bytes(&self->heard, bytes, (size_t)RK_MAX(result, 0));
    return self->ended || strstr(rk_buffer_text(&self->heard), "\r\n\r\n");
}

static outsider ask_to_upgrade(const rk_credentials *credentials, const char *protocol) {
    outsider self = outsider_on(connect_to(rk_control_port(server.control)), credentials);
    SSL_set_connect_state(self.tls);
    rk_buffer request = {0};
    rk_put_format(&request,
                  "GET / HTTP/1.1\r\nHost: reknit\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
                  "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
                  "Sec-WebSocket-Protocol: %s\r\n\r\n",
                  protocol);
    AWAIT(outsider_wrote(&self, request.data, request.length), turn());
    AWAIT(outsider_heard(&self), turn());
    rk_buffer_free(&request);
    return self;
}

static outsider answer_dial(const rk_credentials *credentials) {
    rk_listener listener;
    ASSERT_OK(rk_listener_open(&listener, LOOPBACK, 0, &error));
    greet(LOOPBACK, listener.port);
    AWAIT(is_readable(listener.fd, 0), turn());
    outsider self = outsider_on(rk_listener_accept(&listener), credentials);
    rk_listener_close(&listener);
    SSL_set_accept_state(self.tls);
    AWAIT(outsider_heard(&self), turn());
    return self;
}

Test(control, hears_no_client_without_the_certificate) {
    const rk_credentials *presented[] = {NULL, &other_job};
    for (size_t i = 0; i < RK_COUNT(presented); i++) {
        outsider caller = ask_to_upgrade(presented[i], RK_CONTROL_PROTOCOL);
        cr_assert(caller.ended && caller.heard.length == 0);
        outsider_free(&caller);
    }
    cr_assert_eq(server.closures, 0);
}

Test(control, agrees_on_a_cheap_key_exchange) {
    outsider member = ask_to_upgrade(&job, RK_CONTROL_PROTOCOL);
    cr_assert(!member.ended);
    cr_assert_eq(SSL_get_negotiated_group(member.tls), NID_X25519);
    outsider_free(&member);
}

Test(control, tells_nothing_to_a_server_without_the_certificate) {
    const rk_credentials *presented[] = {NULL, &other_job};
    for (size_t i = 0; i < RK_COUNT(presented); i++) {
        outsider caller = answer_dial(presented[i]);
        cr_assert(caller.ended && caller.heard.length == 0);
        outsider_free(&caller);
        AWAIT(client.closures == i + 1, turn());
    }
}

static void assert_mismatch_logged_once(void) {
    char log[4096] = "";
    (void)fflush(stderr);
    (void)fclose(stderr);
    cr_assert_gt(fread(log, 1, sizeof log - 1, cr_get_redirected_stderr()), 0);
    const char *first = strstr(log, "version_mismatch");
    cr_assert(first && !strstr(first + 1, "version_mismatch"), "%s", log);
}

Test(control, turns_down_a_client_of_another_version, .init = cr_redirect_stderr) {
    for (int i = 0; i < 2; i++) {
        outsider newer = ask_to_upgrade(&job, "reknit.v999");
        ASSERT_CONTAINS(rk_buffer_text(&newer.heard), " 409 ");
        outsider_free(&newer);
    }
    assert_mismatch_logged_once();
}

Test(control, explains_being_turned_down_for_its_version, .init = cr_redirect_stderr) {
    outsider newer = answer_dial(&job);
    ASSERT_CONTAINS(rk_buffer_text(&newer.heard), RK_CONTROL_PROTOCOL);
    const char answer[] = "HTTP/1.1 409 Conflict\r\ncontent-length: 0\r\n\r\n";
    AWAIT(outsider_wrote(&newer, answer, sizeof answer - 1), turn());
    AWAIT(client.closures == 1, turn());
    outsider_free(&newer);
    assert_mismatch_logged_once();
}

Test(control, joins_fragments_up_to_the_limit, .init = cr_redirect_stderr) {
    outsider member = ask_to_upgrade(&job, RK_CONTROL_PROTOCOL);
    ASSERT_CONTAINS(rk_buffer_text(&member.heard), " 101 ");
    /* Each frame is: flags and opcode, mask bit and length, a mask of zeros, the payload. */
    const uint8_t two_fragments[] = {0x02, 0x81, 0, 0, 0, 0, 'a', 0x80, 0x81, 0, 0, 0, 0, 'b'};
    AWAIT(outsider_wrote(&member, two_fragments, sizeof two_fragments), turn());
    AWAIT(server.messages == 1, turn());
    cr_assert_str_eq(rk_buffer_text(&server.received) + sizeof(uint64_t), "ab");

    const uint8_t three_mebibytes[] = {0x82, 0xff, 0, 0, 0, 0, 0, 0x30, 0, 0, 0, 0, 0, 0};
    AWAIT(outsider_wrote(&member, three_mebibytes, sizeof three_mebibytes), turn());
    const size_t length = (size_t)3 << 20;
    uint8_t *bytes = pattern_of(length, 0);
    AWAIT(outsider_wrote(&member, bytes, length), rk_control_service(server.control, 1));
    AWAIT(server.closures == 1, rk_control_service(server.control, 1));
    cr_assert_eq(server.messages, 1);
    free(bytes);
    outsider_free(&member);
}
