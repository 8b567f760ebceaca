#include "net/data/pending_accepts.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/memory.h"
#include "net/connection_limiter.h"

typedef struct {
    int fd;
    int64_t deadline;
    size_t received;
    rk_hello hello;
} pending;

struct rk_pending_accepts {
    rk_pending_accepts_options options;
    rk_listener listener;
    int epoll;
    rk_connection_limiter waiting;
};

/* `connection` is NULL for the listener. */
static bool watch(const rk_pending_accepts *accepts, int fd, pending *connection) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    return epoll_ctl(accepts->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

static reknit_status start(rk_pending_accepts *accepts, rk_error *error) {
    const rk_pending_accepts_options *options = &accepts->options;
    RK_TRY(rk_listener_open(&accepts->listener, options->host, options->port, error));
    rk_listener_defer(&accepts->listener, options->timeout_ms);
    accepts->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (accepts->epoll < 0 || !watch(accepts, accepts->listener.fd, NULL)) {
        return RK_FAIL_ERRNO(error, "cannot watch the data port");
    }
    return REKNIT_OK;
}

reknit_status rk_pending_accepts_open(const rk_pending_accepts_options *options,
                                      rk_pending_accepts **accepts, rk_error *error) {
    *accepts = rk_allocate(1, sizeof **accepts);
    **accepts = (rk_pending_accepts){.options = *options, .epoll = -1};
    reknit_status status = start(*accepts, error);
    if (status != REKNIT_OK) {
        rk_pending_accepts_close(*accepts);
        *accepts = NULL;
    }
    return status;
}

/* Hands the connection over if its hello is complete, and otherwise closes it. */
static void finish(rk_pending_accepts *accepts, pending *connection) {
    rk_limiter_remove(&accepts->waiting, connection);
    (void)epoll_ctl(accepts->epoll, EPOLL_CTL_DEL, connection->fd, NULL);
    if (connection->received == RK_HELLO_SIZE) {
        accepts->options.on_hello(accepts->options.context, connection->fd, &connection->hello);
    } else {
        rk_socket_abort(connection->fd);
    }
    free(connection);
}

static pending *oldest(const rk_pending_accepts *accepts) {
    return accepts->waiting.count > 0 ? accepts->waiting.entries[0].connection : NULL;
}

void rk_pending_accepts_close(rk_pending_accepts *accepts) {
    if (!accepts) {
        return;
    }
    while (oldest(accepts)) {
        finish(accepts, oldest(accepts));
    }
    rk_limiter_free(&accepts->waiting);
    rk_close_if_open(&accepts->epoll);
    rk_listener_close(&accepts->listener);
    free(accepts);
}

const rk_listener *rk_pending_accepts_listener(const rk_pending_accepts *accepts) {
    return &accepts->listener;
}

int rk_pending_accepts_fd(const rk_pending_accepts *accepts) {
    return accepts->epoll;
}

int64_t rk_pending_accepts_deadline(const rk_pending_accepts *accepts) {
    return oldest(accepts) ? oldest(accepts)->deadline : INT64_MAX;
}

/* True once the hello is complete, or the connection has ended. */
static bool read_hello(pending *connection) {
    ssize_t count = recv(connection->fd, connection->hello.bytes + connection->received,
                         RK_HELLO_SIZE - connection->received, 0);
    if (count <= 0) {
        return count == 0 || !rk_socket_would_block();
    }
    connection->received += (size_t)count;
    return connection->received == RK_HELLO_SIZE;
}

static void add(rk_pending_accepts *accepts, int fd) {
    pending *connection = rk_allocate(1, sizeof *connection);
    *connection = (pending){.fd = fd, .deadline = rk_now_ms() + accepts->options.timeout_ms};
    pending *finished =
        read_hello(connection) || !watch(accepts, fd, connection)
            ? connection
            : rk_limiter_add(&accepts->waiting, connection, fd, RK_MAX_PENDING_ACCEPTS);
    if (finished) {
        finish(accepts, finished);
    }
}

void rk_pending_accepts_service(rk_pending_accepts *accepts) {
    struct epoll_event events[RK_MAX_PENDING_ACCEPTS + 1];
    int count = epoll_wait(accepts->epoll, events, RK_COUNT(events), 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr && read_hello(events[i].data.ptr)) {
            finish(accepts, events[i].data.ptr);
        }
    }
    for (int i = 0; i < RK_MAX_PENDING_ACCEPTS; i++) {
        int fd = rk_listener_accept(&accepts->listener);
        if (fd < 0) {
            break;
        }
        add(accepts, fd);
    }
    int64_t now = rk_now_ms();
    while (rk_pending_accepts_deadline(accepts) <= now) {
        finish(accepts, oldest(accepts));
    }
}
