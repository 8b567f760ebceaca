/* The server on real sockets. It listens on two loopback addresses, one of them as a pod's. */
#include "http/server.h"

#include <criterion/criterion.h>
#include <string.h>
#include <unistd.h>

#include "base/thread.h"
#include "net/socket.h"

#define LOCAL "127.0.0.1"
#define PUBLIC "127.0.0.2"
#define UPGRADE                                                                                    \
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"                   \
    "sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
#define OPEN_FEED                                                                                  \
    "GET /feed HTTP/1.1\r\nHost: localhost:1\r\nOrigin: http://localhost:1\r\n" UPGRADE "\r\n"

enum {
    METRICS_LENGTH = 8 << 20 /* more than a socket takes at once */
};

static uint16_t port;
static rk_buffer received;

static void metrics(rk_buffer *text) {
    rk_put_format(text, "%*s", METRICS_LENGTH, "up 1\n");
}

static void feed(uint64_t *cursor, rk_buffer *text) {
    rk_put_format(text, "message %d", (int)(*cursor)++);
}

static void set_up(void) {
    static const rk_http_routes routes = {metrics, "the page", feed};
    rk_http_server *server;
    rk_error error;
    cr_assert_eq(rk_http_server_open(&routes, PUBLIC, 0, &server, &error), REKNIT_OK);
    port = rk_http_server_port(server);
    cr_assert_eq(rk_thread_start("http", rk_http_server_serve, server, &error), REKNIT_OK);
}

TestSuite(server, .init = set_up, .timeout = 60);

static int send_request(const char *host, const char *request) {
    rk_address address;
    rk_error error;
    cr_assert_eq(rk_address_parse(host, port, &address, &error), REKNIT_OK);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(connect(fd, &address.any, address.length), 0);
    cr_assert_gt(send(fd, request, strlen(request), MSG_NOSIGNAL), 0);
    rk_buffer_clear(&received);
    return fd;
}

/* Until `wanted` has come or, if it is NULL, the connection ends. */
static const char *receive(int fd, const char *wanted) {
    while (!wanted || !memmem(rk_buffer_text(&received), received.length, wanted, strlen(wanted))) {
        char bytes[1 << 16];
        ssize_t length = read(fd, bytes, sizeof bytes);
        if (length <= 0) {
            cr_assert_null(wanted, "got: %s", rk_buffer_text(&received));
            close(fd);
            break;
        }
        rk_put_bytes(&received, bytes, (size_t)length);
    }
    return rk_buffer_text(&received);
}

static const char *ask(const char *host, const char *request) {
    return receive(send_request(host, request), NULL);
}

Test(server, answers_each_request_with_its_status) {
    const struct {
        const char *host;
        const char *status;
        const char *request;
    } cases[] = {
        {PUBLIC, "200", "HEAD /metrics?x=1 HTTP/1.0\r\n\r\n"},
        {PUBLIC, "200",
         "HEAD /metrics HTTP/1.1\r\nUpgrade: h2c\r\nHTTP2-Settings: AAQAAAAB\r\n\r\n"},
        {PUBLIC, "403", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"},
        {PUBLIC, "403", OPEN_FEED},
        {PUBLIC, "404", "GET /other HTTP/1.1\r\nHost: localhost\r\n" UPGRADE "\r\n"},
        {LOCAL, "200", "GET / HTTP/1.1\r\nhost:LocalHost:8080\r\n\r\n"},
        {LOCAL, "200", "GET / HTTP/1.1\r\nHost: [::1]:1\r\n\r\n"},
        {LOCAL, "403", "GET / HTTP/1.1\r\n\r\n"},
        {LOCAL, "403", "GET / HTTP/1.1\r\nHost: localhost.test\r\n\r\n"},
        {LOCAL, "403", "GET / HTTP/1.1\r\nHost: localhost:1@a.test\r\n\r\n"},
        {LOCAL, "403", "GET / HTTP/1.1\r\nHost: a.test\r\nHost: localhost\r\n\r\n"},
        {LOCAL, "403", "GET / HTTP/1.1\r\nHost: localhost\r\nHost: a.test\r\n\r\n"},
        {LOCAL, "403",
         "GET /feed HTTP/1.1\r\nHost: localhost:1\r\nOrigin: http://localhost:2\r\n" UPGRADE
         "\r\n"},
        {LOCAL, "403", "GET /feed HTTP/1.1\r\nHost: localhost\r\nOrigin: null\r\n" UPGRADE "\r\n"},
        {LOCAL, "400", "GET /feed HTTP/1.1\r\nHost: localhost\r\n\r\n"},
        {LOCAL, "404", "GET /../etc HTTP/1.1\r\nHost: localhost\r\n\r\n"},
        {LOCAL, "405", "POST /metrics HTTP/1.1\r\n\r\n"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        const char *response = ask(cases[i].host, cases[i].request);
        cr_expect(received.length > 12 && strncmp(response + 9, cases[i].status, 3) == 0,
                  "%s gave %s", cases[i].request, response);
    }
}

Test(server, sends_all_of_a_large_body_and_none_for_head) {
    const char *body = strstr(ask(PUBLIC, "GET /metrics HTTP/1.1\r\n\r\n"), "\r\n\r\n") + 4;
    cr_assert_eq(strlen(body), METRICS_LENGTH);
    const char *response = ask(PUBLIC, "HEAD /metrics HTTP/1.1\r\n\r\n");
    cr_assert(strstr(response, "Content-Length: 8388608\r\n"));
    cr_assert_str_eq(strstr(response, "\r\n\r\n"), "\r\n\r\n");
}

static const char *ask_with_header(const char *name, int length) {
    rk_buffer request = {0};
    rk_put_format(&request, "GET / HTTP/1.1\r\nHost: localhost\r\n%s: %0*d\r\n\r\n", name, length,
                  0);
    const char *response = ask(LOCAL, rk_buffer_text(&request));
    rk_buffer_free(&request);
    return response;
}

Test(server, closes_a_connection_with_too_long_or_no_request) {
    cr_expect(strstr(ask_with_header("Cookie", 15 << 10), "the page"));
    cr_expect_null(strstr(ask_with_header("Cookie", 16 << 10), "the page"));
    cr_expect(strstr(ask_with_header("Origin", 1000), " 403 "));
    cr_expect_null(strstr(ask(PUBLIC, "CONNECT a.test:80 HTTP/1.1\r\n\r\n"), " 200 "));
    cr_expect_null(strstr(ask(PUBLIC, "nonsense\r\n\r\n"), " 200 "));
}

Test(server, gives_a_request_ten_seconds) {
    cr_expect_str_eq(ask(PUBLIC, "GET /metrics HTTP/1.1\r\nHost: "), "");
}

Test(server, a_feed_goes_on_until_its_client_speaks_and_then_makes_room) {
    for (int i = 0; i < 10; i++) {
        int fd = send_request(LOCAL, OPEN_FEED);
        receive(fd, i == 0 ? "message 2" : "message 0");
        const char text_frame[] = "\x81\x81mask!";
        cr_assert_gt(write(fd, text_frame, sizeof text_frame - 1), 0);
        receive(fd, NULL);
    }
}
