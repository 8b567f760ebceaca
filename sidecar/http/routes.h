/* What a read-only HTTP server answers to whom. There is no I/O or parsing here.
 *
 *   GET /metrics   to anybody
 *   GET /          a page, and
 *   GET /feed      a WebSocket that only sends, both to a local client that asks for localhost */
#pragma once

#include "base/buffer.h"

typedef struct {
    void (*metrics)(rk_buffer *text);
    const char *page; /* NULL: there is no page, and no feed */
    /* Appends the next message, as UTF-8. `cursor` belongs to one client, and begins as 0. */
    void (*feed)(uint64_t *cursor, rk_buffer *text);
} rk_http_routes;

typedef enum {
    RK_HTTP_GET,
    RK_HTTP_HEAD,
    RK_HTTP_OTHER_METHOD
} rk_http_method;

typedef struct {
    rk_http_method method;
    const char *path;
    const char *host;   /* the header, or "" */
    const char *origin; /* the header, or "" */
    bool wants_websocket;
    bool is_local; /* it came to the loopback address */
    bool has_room_for_feed;
} rk_http_route_request;

/* True if the connection is to become a feed. Otherwise it appends the whole response. */
bool rk_http_route(const rk_http_routes *routes, const rk_http_route_request *request,
                   rk_buffer *response);
