/* What a client with no credentials can send to the port of the metrics and the status page. */
#include "http/routes.h"

#include <string.h>

#include "fuzz.h"

#define PAGE "for local clients alone"

enum {
    PIECE = 37 /* bytes at a time, so that heads and frames arrive in parts */
};

static void metrics(rk_buffer *text) {
    rk_put_format(text, "up 1\n");
}

void seed_site(void) {
    static const char *const requests[] = {
        "HEAD /metrics?a HTTP/1.0\r\n\r\n", "GET / HTTP/1.1\r\nHost: [::1]:80\r\n\r\n",
        ("GET /feed HTTP/1.1\r\nHost: localhost\r\nOrigin: http://localhost\r\n"
         "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
         "\x89\x82maskhi\x8a\x80mask\x88\x80mask")};
    for (size_t i = 0; i < RK_COUNT(requests); i++) {
        rk_buffer seed = {0};
        rk_put_format(&seed, "%s", requests[i]);
        add_seed(&seed);
    }
}

static void converse(bool local, const uint8_t *bytes, size_t length) {
    static const rk_http_routes site = {.metrics = metrics, .page = PAGE};
    rk_buffer input = {0};
    rk_buffer output = {0};
    rk_http_routes_stage stage = RK_HTTP_ROUTES_REQUEST;
    for (size_t at = 0; at < length && stage != RK_HTTP_ROUTES_DONE; at += PIECE) {
        rk_put_bytes(&input, bytes + at, RK_MIN(length - at, PIECE));
        if (stage == RK_HTTP_ROUTES_REQUEST) {
            stage =
                rk_http_routes_answer(&site, (rk_http_routes_client){local, true}, &input, &output);
        }
        RK_ASSERT(local ||
                  (stage != RK_HTTP_ROUTES_FEED && !strstr(rk_buffer_text(&output), PAGE)));
        if (stage == RK_HTTP_ROUTES_FEED) {
            stage = rk_http_routes_answer_frames(&input, &output);
        }
        RK_ASSERT((stage == RK_HTTP_ROUTES_REQUEST) == (output.length == 0));
    }
    rk_buffer_free(&input);
    rk_buffer_free(&output);
}

void fuzz_site(const uint8_t *bytes, size_t length) {
    converse(false, bytes, length);
    converse(true, bytes, length);
}
