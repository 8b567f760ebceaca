#include "http/routes.h"

#include <criterion/criterion.h>
#include <string.h>

#include "http/prometheus.h"

#define UPGRADE "Sec-WebSocket-Version: 13\r\nsec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n"

static rk_buffer input, output;

static void metrics(rk_buffer *text) {
    rk_put_format(text, "up 1\n");
}

static void feed(uint64_t *length, rk_buffer *text) {
    rk_put_format(text, "%*s", (int)*length, "");
    *length = 0;
}

static const rk_http_routes SITE = {metrics, "the page", feed};

static rk_http_routes_stage ask(bool local, const char *request) {
    rk_buffer_clear(&input);
    rk_buffer_clear(&output);
    rk_put_format(&input, "%s", request);
    return rk_http_routes_answer(&SITE, (rk_http_routes_client){local, true}, &input, &output);
}

Test(site, answers_each_request_with_its_status) {
    const struct {
        bool local;
        const char *status;
        const char *request;
    } cases[] = {
        {false, "200", "GET /metrics?x=1 HTTP/1.0\r\n\r\n"},
        {false, "403", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"},
        {false, "403", "GET /feed HTTP/1.1\r\nHost: localhost\r\n" UPGRADE "\r\n"},
        {true, "200", "GET / HTTP/1.1\r\nhost:LocalHost:8080 \r\n\r\n"},
        {true, "200", "GET / HTTP/1.1\r\nHost: [::1]:1\r\n\r\n"},
        {true, "403", "GET / HTTP/1.1\r\n\r\n"},
        {true, "403", "GET / HTTP/1.1\r\nHost: localhost.test\r\n\r\n"},
        {true, "403", "GET / HTTP/1.1\r\nHost: localhost:1@a.test\r\n\r\n"},
        {true, "400", "GET / HTTP/1.1\r\nHost: a.test\r\nHost: localhost\r\n\r\n"},
        {true, "403",
         "GET /feed HTTP/1.1\r\nHost: localhost:1\r\nOrigin: http://localhost:2\r\n" UPGRADE
         "\r\n"},
        {true, "403", "GET /feed HTTP/1.1\r\nHost: localhost\r\nOrigin: null\r\n" UPGRADE "\r\n"},
        {true, "400", "GET /feed HTTP/1.1\r\nHost: localhost\r\n\r\n"},
        {true, "404", "GET /../etc HTTP/1.1\r\nHost: localhost\r\n\r\n"},
        {true, "405", "POST /metrics HTTP/1.1\r\n\r\n"},
        {true, "400", "GET\r\n\r\n"},
        {true, "400", "\r\n\r\n"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cr_expect_eq(ask(cases[i].local, cases[i].request), RK_HTTP_ROUTES_DONE);
        cr_expect_eq(strncmp(rk_buffer_text(&output) + 9, cases[i].status, 3), 0, "%s gave %s",
                     cases[i].request, rk_buffer_text(&output));
    }
    ask(false, "HEAD /metrics HTTP/1.1\r\n\r\n");
    cr_expect(strstr(rk_buffer_text(&output), "Content-Length: 5\r\n"));
    cr_expect_null(strstr(rk_buffer_text(&output), "up 1"));
}

Test(site, waits_for_a_request_only_up_to_its_limit) {
    cr_assert_eq(ask(true, "GET / HTTP/1.1\r\nCookie: "), RK_HTTP_ROUTES_REQUEST);
    rk_put_format(&input, "%*s", RK_MAX_HTTP_REQUEST, "");
    cr_assert_eq(rk_http_routes_answer(&SITE, (rk_http_routes_client){0}, &input, &output),
                 RK_HTTP_ROUTES_DONE);
    cr_expect(strstr(rk_buffer_text(&output), " 431 "));
}

/* The key, the ping and the lengths are the examples of RFC 6455. */
Test(site, speaks_websocket) {
    cr_assert_eq(ask(true, "GET /feed HTTP/1.1\r\nHost: localhost:1\r\n"
                           "Origin: http://localhost:1\r\n" UPGRADE "\r\n\x89\x85\x37\xfa"),
                 RK_HTTP_ROUTES_FEED);
    cr_expect(strstr(rk_buffer_text(&output), "Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n"));
    rk_buffer_clear(&output);
    cr_assert_eq(rk_http_routes_answer_frames(&input, &output), RK_HTTP_ROUTES_FEED);
    rk_put_format(&input, "\x21\x3d\x7f\x9f\x4d\x51\x58");
    cr_assert_eq(rk_http_routes_answer_frames(&input, &output), RK_HTTP_ROUTES_FEED);
    cr_expect_str_eq(rk_buffer_text(&output), "\x8a\x05Hello");

    rk_buffer_clear(&output);
    rk_http_routes_feed(&SITE, &(uint64_t){256}, &output);
    cr_expect_arr_eq(output.data, "\x81\x7e\x01\x00 ", 5);
    rk_buffer_clear(&output);
    rk_http_routes_feed(&SITE, &(uint64_t){65536}, &output);
    cr_expect_arr_eq(output.data, "\x81\x7f\0\0\0\0\0\x01\0\0 ", 11);

    rk_put_format(&input, "\x81\x85");
    cr_expect_eq(rk_http_routes_answer_frames(&input, &output), RK_HTTP_ROUTES_DONE);
}

Test(exposition, a_bucket_includes_its_bound_and_those_below) {
    static rk_histogram histogram;
    rk_histogram_add(&histogram, 25);
    rk_histogram_add(&histogram, 26);
    rk_histogram_add(&histogram, 61000000);
    rk_metric metric = rk_metric_begin(&output, "histogram", "t", "k", "Time.");
    rk_metric_put_histogram(&metric, "v", &histogram);
    const char *text = rk_buffer_text(&output);
    cr_expect(strstr(text, "le=\"2.5e-05\"} 1\nt_bucket{k=\"v\",le=\"0.0001\"} 2\n"), "%s", text);
    cr_expect(strstr(text, "le=\"+Inf\"} 3\nt_sum{k=\"v\"} 61.000051\nt_count{k=\"v\"} 3\n"));
}
