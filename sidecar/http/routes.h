/* What a read-only HTTP server says, with no I/O:
 *
 *   GET /metrics   to anybody
 *   GET /          a page, and
 *   GET /feed      a WebSocket that only sends, to a local client that asks for localhost */
#pragma once

#include "base/buffer.h"

enum {
    RK_MAX_HTTP_REQUEST = 16 << 10 /* a browser sends all the cookies that localhost ever set */
};

typedef struct {
    void (*metrics)(rk_buffer *text);
    const char *page; /* NULL: there is no page, and no feed */
    /* Appends the next message, as UTF-8. `cursor` belongs to one client, and begins as 0. */
    void (*feed)(uint64_t *cursor, rk_buffer *text);
} rk_http_routes;

typedef struct {
    bool local;    /* it came to the loopback address */
    bool may_feed; /* there is room for another feed */
} rk_http_routes_client;

typedef enum {
    RK_HTTP_ROUTES_REQUEST, /* the request is not whole yet */
    RK_HTTP_ROUTES_FEED,
    RK_HTTP_ROUTES_DONE /* close, once the output is sent */
} rk_http_routes_stage;

/* These two take from `input` what they can, append to `output`, and give the next stage. They are
 * safe on any bytes, and never wait for more than RK_MAX_HTTP_REQUEST. */
rk_http_routes_stage rk_http_routes_answer(const rk_http_routes *site, rk_http_routes_client client,
                                           rk_buffer *input, rk_buffer *output);
rk_http_routes_stage rk_http_routes_answer_frames(rk_buffer *input, rk_buffer *output);

/* Appends the feed's next message, as a frame. */
void rk_http_routes_feed(const rk_http_routes *site, uint64_t *cursor, rk_buffer *output);
