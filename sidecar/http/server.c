#include "http/server.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "net/socket.h"

#define LOOPBACK "127.0.0.1"

enum {
    LOCAL,
    PUBLIC,
    DOORS
};

enum {
    PLACES = 32, /* at each door */
    MOST_FEEDS = 8,
    PATIENCE_MS = 10000, /* for a whole exchange, or for one message of a feed to be taken */
    FEED_PERIOD_MS = 250,
};

typedef struct {
    int fd; /* -1 for a free place */
    rk_http_routes_stage stage;
    uint64_t arrival; /* counts from 1 */
    int64_t deadline;
    int64_t feed_at;
    uint64_t cursor;
    rk_buffer input;
    rk_buffer output;
} caller;

struct rk_http_server {
    const rk_http_routes *site;
    uint64_t arrivals;
    rk_listener doors[DOORS];
    caller callers[DOORS * PLACES];
};

static reknit_status open_doors(rk_http_server *web, const char *host, uint16_t port,
                                rk_error *error) {
    if (!web->site->page) {
        return rk_listener_open(&web->doors[PUBLIC], host, port, error);
    }
    RK_TRY(rk_listener_open(&web->doors[LOCAL], LOOPBACK, port, error));
    return strcmp(host, LOOPBACK) == 0
               ? REKNIT_OK
               : rk_listener_open(&web->doors[PUBLIC], host, web->doors[LOCAL].port, error);
}

reknit_status rk_http_server_open(const rk_http_routes *site, const char *host, uint16_t port,
                                  rk_http_server **web, rk_error *error) {
    rk_http_server *self = rk_allocate(1, sizeof *self);
    self->site = site;
    self->doors[LOCAL] = self->doors[PUBLIC] = (rk_listener){.fd = -1, .reserve = -1};
    for (size_t i = 0; i < RK_COUNT(self->callers); i++) {
        self->callers[i].fd = -1;
    }
    reknit_status status = open_doors(self, host, port, error);
    if (status != REKNIT_OK) {
        rk_listener_close(&self->doors[LOCAL]);
        free(self);
        return status;
    }
    *web = self;
    return REKNIT_OK;
}

uint16_t rk_http_server_port(const rk_http_server *web) {
    return web->doors[web->site->page ? LOCAL : PUBLIC].port;
}

static void dismiss(caller *one) {
    rk_close_if_open(&one->fd);
    rk_buffer_free(&one->input);
    rk_buffer_free(&one->output);
    *one = (caller){.fd = -1};
}

/* A free place counts as the oldest. Feeds are too few to fill a door. */
static void admit(rk_http_server *web, size_t door, int64_t now) {
    int fd = rk_listener_accept(&web->doors[door]);
    if (fd < 0) {
        return;
    }
    caller *places = &web->callers[door * PLACES];
    caller *oldest = places;
    for (caller *one = places; one < places + PLACES; one++) {
        if (oldest->stage == RK_HTTP_ROUTES_FEED ||
            (one->stage != RK_HTTP_ROUTES_FEED && one->arrival < oldest->arrival)) {
            oldest = one;
        }
    }
    dismiss(oldest);
    *oldest = (caller){.fd = fd,
                       .stage = RK_HTTP_ROUTES_REQUEST,
                       .arrival = ++web->arrivals,
                       .deadline = now + PATIENCE_MS};
}

static rk_http_routes_client describe(const rk_http_server *web, const caller *one) {
    size_t feeds = 0;
    for (size_t i = 0; i < RK_COUNT(web->callers); i++) {
        feeds += web->callers[i].stage == RK_HTTP_ROUTES_FEED;
    }
    return (rk_http_routes_client){.local = (one - web->callers) / PLACES == LOCAL,
                                   .may_feed = feeds < MOST_FEEDS};
}

/* These two return false once the connection is over. */
static bool receive(const rk_http_server *web, caller *one) {
    char bytes[4096];
    ssize_t length = recv(one->fd, bytes, sizeof bytes, 0);
    if (length <= 0) {
        return length < 0 && rk_socket_would_block();
    }
    if (one->stage != RK_HTTP_ROUTES_DONE) {
        rk_put_bytes(&one->input, bytes, (size_t)length);
    }
    if (one->stage == RK_HTTP_ROUTES_REQUEST) {
        one->stage =
            rk_http_routes_answer(web->site, describe(web, one), &one->input, &one->output);
    }
    if (one->stage == RK_HTTP_ROUTES_FEED) {
        one->stage = rk_http_routes_answer_frames(&one->input, &one->output);
    }
    return true;
}

static bool transmit(caller *one) {
    ssize_t length = send(one->fd, one->output.data, one->output.length, MSG_NOSIGNAL);
    if (length < 0) {
        return rk_socket_would_block();
    }
    rk_buffer_drop(&one->output, (size_t)length);
    /* Closing with input unread would reset the connection, and could lose the reply. */
    if (one->output.length == 0 && one->stage == RK_HTTP_ROUTES_DONE) {
        shutdown(one->fd, SHUT_WR);
    }
    return true;
}

/* Nothing is read or fed while output waits, which bounds it. Returns when to look again. */
static int64_t attend(const rk_http_server *web, caller *one, bool ready, int64_t now) {
    if (now >= one->deadline ||
        (ready && !(one->output.length > 0 ? transmit(one) : receive(web, one)))) {
        dismiss(one);
        return INT64_MAX;
    }
    if (one->stage != RK_HTTP_ROUTES_FEED || one->output.length > 0) {
        return one->deadline;
    }
    if (now >= one->feed_at) {
        rk_http_routes_feed(web->site, &one->cursor, &one->output);
        one->feed_at = now + FEED_PERIOD_MS;
        one->deadline = now + PATIENCE_MS;
    }
    return one->feed_at;
}

static void take_turn(rk_http_server *web, int64_t *wake_at) {
    struct pollfd fds[DOORS + DOORS * PLACES];
    for (size_t door = 0; door < DOORS; door++) {
        fds[door] = (struct pollfd){web->doors[door].fd, POLLIN, 0};
    }
    for (size_t i = 0; i < RK_COUNT(web->callers); i++) {
        const caller *one = &web->callers[i];
        fds[DOORS + i] = (struct pollfd){one->fd, one->output.length > 0 ? POLLOUT : POLLIN, 0};
    }
    poll(fds, RK_COUNT(fds), *wake_at == INT64_MAX ? -1 : (int)RK_MAX(*wake_at - rk_now_ms(), 0));
    int64_t now = rk_now_ms();
    *wake_at = INT64_MAX;
    for (size_t i = 0; i < RK_COUNT(web->callers); i++) {
        if (web->callers[i].fd >= 0) {
            int64_t due_at = attend(web, &web->callers[i], fds[DOORS + i].revents != 0, now);
            *wake_at = RK_MIN(*wake_at, due_at);
        }
    }
    for (size_t door = 0; door < DOORS; door++) {
        if (fds[door].revents) {
            admit(web, door, now);
            *wake_at = RK_MIN(*wake_at, now + PATIENCE_MS);
        }
    }
}

void *rk_http_server_serve(void *argument) {
    for (int64_t wake_at = INT64_MAX;;) {
        take_turn(argument, &wake_at);
    }
    return NULL;
}
