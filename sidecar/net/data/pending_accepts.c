#include "net/data/pending_accepts.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/memory.h"

typedef struct {
    int fd;
    int64_t deadline;
    size_t heard;
    rk_hello hello;
} caller;

struct rk_pending_accepts {
    rk_pending_accepts_options options;
    rk_listener listener;
    int epoll;
    size_t seated;
    caller seats[RK_MAX_PENDING_ACCEPTS]; /* oldest first */
};

static bool watch(rk_pending_accepts *pending_accepts, int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    return epoll_ctl(pending_accepts->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

static reknit_status start(rk_pending_accepts *pending_accepts, rk_error *error) {
    RK_TRY(rk_listener_open(&pending_accepts->listener, pending_accepts->options.host,
                            pending_accepts->options.port, error));
    int hold_back_s = (int)RK_MIN(pending_accepts->options.timeout_ms / 1000 + 1, INT16_MAX);
    (void)setsockopt(pending_accepts->listener.fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &hold_back_s,
                     sizeof hold_back_s);
    pending_accepts->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (pending_accepts->epoll < 0 || !watch(pending_accepts, pending_accepts->listener.fd)) {
        return RK_FAIL_ERRNO(error, "cannot watch the data port");
    }
    return REKNIT_OK;
}

reknit_status rk_pending_accepts_open(const rk_pending_accepts_options *options,
                                      rk_pending_accepts **pending_accepts, rk_error *error) {
    *pending_accepts = rk_allocate(1, sizeof **pending_accepts);
    (*pending_accepts)->options = *options;
    (*pending_accepts)->epoll = -1;
    reknit_status status = start(*pending_accepts, error);
    if (status != REKNIT_OK) {
        rk_pending_accepts_close(*pending_accepts);
        *pending_accepts = NULL;
    }
    return status;
}

static caller unseat(rk_pending_accepts *pending_accepts, size_t seat) {
    caller leaving = pending_accepts->seats[seat];
    (void)epoll_ctl(pending_accepts->epoll, EPOLL_CTL_DEL, leaving.fd, NULL);
    pending_accepts->seated--;
    memmove(pending_accepts->seats + seat, pending_accepts->seats + seat + 1,
            (pending_accepts->seated - seat) * sizeof(caller));
    return leaving;
}

static void dismiss_oldest(rk_pending_accepts *pending_accepts) {
    rk_socket_abort(unseat(pending_accepts, 0).fd);
}

void rk_pending_accepts_close(rk_pending_accepts *pending_accepts) {
    if (!pending_accepts) {
        return;
    }
    while (pending_accepts->seated > 0) {
        dismiss_oldest(pending_accepts);
    }
    rk_close_if_open(&pending_accepts->epoll);
    rk_listener_close(&pending_accepts->listener);
    free(pending_accepts);
}

const rk_listener *rk_pending_accepts_listener(const rk_pending_accepts *pending_accepts) {
    return &pending_accepts->listener;
}

int rk_pending_accepts_fd(const rk_pending_accepts *pending_accepts) {
    return pending_accepts->epoll;
}

int64_t rk_pending_accepts_deadline(const rk_pending_accepts *pending_accepts) {
    return pending_accepts->seated > 0 ? pending_accepts->seats[0].deadline : INT64_MAX;
}

/* True once the caller has said a whole hello, or has gone. */
static bool has_finished(caller *who) {
    ssize_t received = recv(who->fd, who->hello.bytes + who->heard, RK_HELLO_SIZE - who->heard, 0);
    if (received <= 0) {
        return received == 0 || !rk_socket_would_block();
    }
    who->heard += (size_t)received;
    return who->heard == RK_HELLO_SIZE;
}

static void pass_on(rk_pending_accepts *pending_accepts, const caller *who) {
    if (who->heard == RK_HELLO_SIZE) {
        pending_accepts->options.greeted(pending_accepts->options.context, who->fd, &who->hello);
    } else {
        rk_socket_abort(who->fd);
    }
}

static void attach(rk_pending_accepts *pending_accepts, int fd) {
    caller who = {.fd = fd, .deadline = rk_now_ms() + pending_accepts->options.timeout_ms};
    if (has_finished(&who) || !watch(pending_accepts, fd)) {
        pass_on(pending_accepts, &who);
        return;
    }
    if (pending_accepts->seated == RK_MAX_PENDING_ACCEPTS) {
        dismiss_oldest(pending_accepts);
    }
    pending_accepts->seats[pending_accepts->seated++] = who;
}

static void hear_seated(rk_pending_accepts *pending_accepts, int fd) {
    for (size_t seat = 0; seat < pending_accepts->seated; seat++) {
        if (pending_accepts->seats[seat].fd == fd && has_finished(&pending_accepts->seats[seat])) {
            caller who = unseat(pending_accepts, seat);
            pass_on(pending_accepts, &who);
            return;
        }
    }
}

void rk_pending_accepts_service(rk_pending_accepts *pending_accepts) {
    struct epoll_event events[RK_MAX_PENDING_ACCEPTS + 1];
    int count = epoll_wait(pending_accepts->epoll, events, RK_COUNT(events), 0);
    for (int i = 0; i < count; i++) {
        hear_seated(pending_accepts, events[i].data.fd);
    }
    for (int i = 0; i < RK_MAX_PENDING_ACCEPTS; i++) {
        int fd = rk_listener_accept(&pending_accepts->listener);
        if (fd < 0) {
            break;
        }
        attach(pending_accepts, fd);
    }
    int64_t now = rk_now_ms();
    while (rk_pending_accepts_deadline(pending_accepts) <= now) {
        dismiss_oldest(pending_accepts);
    }
}
