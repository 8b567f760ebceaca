#include "http/server.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "net/connection_limiter.h"
#include "net/event_loop.h"

#define LOOPBACK "127.0.0.1"
#define PROTOCOL "http"

enum {
    MAX_CONNECTIONS = 32, /* at each listener, besides feeds */
    MAX_FEEDS = 8,
    MAX_DESCRIPTORS = 4 * MAX_CONNECTIONS, /* with room for connections that are being closed */
    MAX_REQUEST = 16 << 10, /* a browser sends all the cookies that localhost ever set */
    TIMEOUT_SECONDS = 10,   /* for a request, or for one message of a feed to be taken */
    FEED_PERIOD_MS = 250,
    HEADER_SIZE = 256
};

/* It is the opaque user data of its listener, and of the connections that that accepts. */
typedef struct {
    rk_listener listener;
    rk_connection_limiter connections;
} endpoint;

struct rk_http_server {
    const rk_http_routes *routes;
    struct lws_context *context;
    struct lws_vhost *vhost;
    endpoint local;
    endpoint public;
    size_t feeds;
};

static void accept_connection(const rk_http_server *server, endpoint *at) {
    int fd = rk_listener_accept(&at->listener);
    /* On failure the library closes the socket. */
    struct lws *wsi = fd < 0 ? NULL : lws_adopt_socket_vhost(server->vhost, fd);
    if (!wsi) {
        return;
    }
    lws_set_opaque_user_data(wsi, at);
    struct lws *excess = rk_limiter_add(&at->connections, wsi, fd, MAX_CONNECTIONS);
    if (excess) {
        lws_set_timeout(excess, PENDING_TIMEOUT_USER_OK, LWS_TO_KILL_ASYNC);
    }
}

/* A value that is too long becomes one that matches nothing. */
static const char *header(struct lws *wsi, enum lws_token_indexes token, char *value) {
    return lws_hdr_copy(wsi, value, HEADER_SIZE, token) < 0 ? "?" : value;
}

/* What the library needs before the bytes that it is to write. */
static rk_buffer new_output(void) {
    rk_buffer output = {0};
    rk_put_bytes(&output, (const uint8_t[LWS_PRE]){0}, LWS_PRE);
    return output;
}

/* The library keeps what the socket does not take, and sends it before it closes the connection. */
static bool write_output(struct lws *wsi, const rk_buffer *output, enum lws_write_protocol kind) {
    return lws_write(wsi, output->data + LWS_PRE, output->length - LWS_PRE, kind) >= 0;
}

/* True if the connection is to become a feed. Otherwise it has been answered. */
static bool route(const rk_http_server *server, struct lws *wsi, bool wants_websocket) {
    char host[HEADER_SIZE];
    char origin[HEADER_SIZE];
    char *path = NULL;
    int path_length = 0;
    int method = lws_http_get_uri_and_method(wsi, &path, &path_length);
    rk_http_route_request request = {.method = method == LWSHUMETH_GET    ? RK_HTTP_GET
                                               : method == LWSHUMETH_HEAD ? RK_HTTP_HEAD
                                                                          : RK_HTTP_OTHER_METHOD,
                                     .path = path ? path : "",
                                     .host = header(wsi, WSI_TOKEN_HOST, host),
                                     .origin = header(wsi, WSI_TOKEN_ORIGIN, origin),
                                     .wants_websocket = wants_websocket,
                                     .is_local = lws_get_opaque_user_data(wsi) == &server->local,
                                     .has_room_for_feed = server->feeds < MAX_FEEDS};
    rk_buffer response = new_output();
    bool is_feed = rk_http_route(server->routes, &request, &response);
    if (!is_feed) {
        write_output(wsi, &response, LWS_WRITE_HTTP_FINAL);
    }
    rk_buffer_free(&response);
    return is_feed;
}

typedef struct {
    bool open;
    bool due; /* the library also calls for a write of its own accord */
    uint64_t cursor;
} feed;

static bool write_feed(const rk_http_server *server, struct lws *wsi, feed *self) {
    self->due = false;
    lws_set_timer_usecs(wsi, FEED_PERIOD_MS * LWS_US_PER_MS);
    lws_set_timeout(wsi, PENDING_TIMEOUT_USER_OK, TIMEOUT_SECONDS);
    rk_buffer message = new_output();
    server->routes->feed(&self->cursor, &message);
    bool written = write_output(wsi, &message, LWS_WRITE_TEXT);
    rk_buffer_free(&message);
    return written;
}

/* Returns what the library expects: 0, or -1 to close the connection. */
static int on_event(struct lws *wsi, enum lws_callback_reasons reason, void *user, void *in,
                    size_t length) {
    (void)length;
    rk_http_server *server = lws_context_user(lws_get_context(wsi));
    feed *self = user;
    switch (reason) {
    case LWS_CALLBACK_RAW_RX_FILE:
        accept_connection(server, lws_get_opaque_user_data(wsi));
        return 0;
    case LWS_CALLBACK_HTTP:
        route(server, wsi, false);
        return -1;
    case LWS_CALLBACK_HTTP_CONFIRM_UPGRADE: /* an offer of HTTP/2 is answered as a plain request */
        return route(server, wsi, strcasecmp(in, "websocket") == 0) ? 0 : -1;
    case LWS_CALLBACK_ESTABLISHED:
        rk_limiter_remove(&server->local.connections, wsi);
        server->feeds++;
        *self = (feed){.open = true, .due = true};
        return lws_callback_on_writable(wsi) < 0 ? -1 : 0;
    case LWS_CALLBACK_TIMER:
        self->due = true;
        return lws_callback_on_writable(wsi) < 0 ? -1 : 0;
    case LWS_CALLBACK_SERVER_WRITEABLE:
        return !self->due || write_feed(server, wsi, self) ? 0 : -1;
    case LWS_CALLBACK_CLOSED:
        server->feeds -= self && self->open;
        return 0;
    case LWS_CALLBACK_WSI_DESTROY:
        rk_limiter_remove(&server->local.connections, wsi);
        rk_limiter_remove(&server->public.connections, wsi);
        return 0;
    case LWS_CALLBACK_RECEIVE:   /* a feed only sends */
    case LWS_CALLBACK_RAW_ADOPT: /* what the library makes of CONNECT */
        return -1;
    default:
        return 0;
    }
}

static reknit_status listen_at(const rk_http_server *server, endpoint *at, const char *host,
                               uint16_t port, rk_error *error) {
    RK_TRY(rk_listener_open(&at->listener, host, port, error));
    return rk_event_loop_watch(server->vhost, PROTOCOL, &at->listener, at, error);
}

static reknit_status start(rk_http_server *server, const char *host, uint16_t port,
                           rk_error *error) {
    static const struct lws_protocols protocols[] = {
        {.name = PROTOCOL, .callback = on_event, .per_session_data_size = sizeof(feed)}, {0}};
    struct lws_context_creation_info info = {.protocols = protocols,
                                             .max_http_header_data = MAX_REQUEST,
                                             .fd_limit_per_thread = MAX_DESCRIPTORS,
                                             .timeout_secs = TIMEOUT_SECONDS,
                                             .timeout_secs_ah_idle = TIMEOUT_SECONDS,
                                             .user = server};
    RK_TRY(rk_event_loop_open(&info, &server->context, &server->vhost, error));
    if (!server->routes->page) {
        return listen_at(server, &server->public, host, port, error);
    }
    RK_TRY(listen_at(server, &server->local, LOOPBACK, port, error));
    return strcmp(host, LOOPBACK) == 0
               ? REKNIT_OK
               : listen_at(server, &server->public, host, server->local.listener.port, error);
}

reknit_status rk_http_server_open(const rk_http_routes *routes, const char *host, uint16_t port,
                                  rk_http_server **server, rk_error *error) {
    rk_http_server *made = rk_allocate(1, sizeof *made);
    made->routes = routes;
    made->local.listener = made->public.listener = (rk_listener){.fd = -1, .reserve = -1};
    reknit_status status = start(made, host, port, error);
    if (status == REKNIT_OK) {
        *server = made;
        return REKNIT_OK;
    }
    if (made->context) {
        lws_context_destroy(made->context);
    }
    rk_listener_close(&made->local.listener);
    rk_listener_close(&made->public.listener);
    free(made);
    return status;
}

uint16_t rk_http_server_port(const rk_http_server *server) {
    return (server->routes->page ? &server->local : &server->public)->listener.port;
}

void *rk_http_server_serve(void *server) {
    for (;;) {
        int outcome = lws_service(((rk_http_server *)server)->context, 0);
        RK_ASSERT(outcome >= 0);
    }
    return NULL;
}
