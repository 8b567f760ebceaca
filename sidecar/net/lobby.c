#include "net/lobby.h"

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

struct rk_lobby {
    rk_lobby_options options;
    rk_listener listener;
    int epoll;
    size_t seated;
    caller seats[RK_LOBBY_SEATS]; /* oldest first */
};

static bool watch(rk_lobby *lobby, int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    return epoll_ctl(lobby->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

static reknit_status start(rk_lobby *lobby, rk_error *error) {
    RK_TRY(rk_listener_open(&lobby->listener, lobby->options.host, lobby->options.port, error));
    int hold_back_s = (int)RK_MIN(lobby->options.timeout_ms / 1000 + 1, INT16_MAX);
    (void)setsockopt(lobby->listener.fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &hold_back_s,
                     sizeof hold_back_s);
    lobby->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (lobby->epoll < 0 || !watch(lobby, lobby->listener.fd)) {
        return RK_FAIL_ERRNO(error, "cannot watch the data port");
    }
    return REKNIT_OK;
}

reknit_status rk_lobby_open(const rk_lobby_options *options, rk_lobby **lobby, rk_error *error) {
    *lobby = rk_allocate(1, sizeof **lobby);
    (*lobby)->options = *options;
    (*lobby)->epoll = -1;
    reknit_status status = start(*lobby, error);
    if (status != REKNIT_OK) {
        rk_lobby_close(*lobby);
        *lobby = NULL;
    }
    return status;
}

static caller unseat(rk_lobby *lobby, size_t seat) {
    caller leaving = lobby->seats[seat];
    (void)epoll_ctl(lobby->epoll, EPOLL_CTL_DEL, leaving.fd, NULL);
    lobby->seated--;
    memmove(lobby->seats + seat, lobby->seats + seat + 1, (lobby->seated - seat) * sizeof(caller));
    return leaving;
}

static void dismiss_oldest(rk_lobby *lobby) {
    rk_socket_abort(unseat(lobby, 0).fd);
}

void rk_lobby_close(rk_lobby *lobby) {
    if (!lobby) {
        return;
    }
    while (lobby->seated > 0) {
        dismiss_oldest(lobby);
    }
    rk_close_if_open(&lobby->epoll);
    rk_listener_close(&lobby->listener);
    free(lobby);
}

const rk_listener *rk_lobby_listener(const rk_lobby *lobby) {
    return &lobby->listener;
}

int rk_lobby_fd(const rk_lobby *lobby) {
    return lobby->epoll;
}

int64_t rk_lobby_deadline(const rk_lobby *lobby) {
    return lobby->seated > 0 ? lobby->seats[0].deadline : INT64_MAX;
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

static void pass_on(rk_lobby *lobby, const caller *who) {
    if (who->heard == RK_HELLO_SIZE) {
        lobby->options.greeted(lobby->options.context, who->fd, &who->hello);
    } else {
        rk_socket_abort(who->fd);
    }
}

static void welcome(rk_lobby *lobby, int fd) {
    caller who = {.fd = fd, .deadline = rk_now_ms() + lobby->options.timeout_ms};
    if (has_finished(&who) || !watch(lobby, fd)) {
        pass_on(lobby, &who);
        return;
    }
    if (lobby->seated == RK_LOBBY_SEATS) {
        dismiss_oldest(lobby);
    }
    lobby->seats[lobby->seated++] = who;
}

static void hear_seated(rk_lobby *lobby, int fd) {
    for (size_t seat = 0; seat < lobby->seated; seat++) {
        if (lobby->seats[seat].fd == fd && has_finished(&lobby->seats[seat])) {
            caller who = unseat(lobby, seat);
            pass_on(lobby, &who);
            return;
        }
    }
}

void rk_lobby_service(rk_lobby *lobby) {
    struct epoll_event events[RK_LOBBY_SEATS + 1];
    int count = epoll_wait(lobby->epoll, events, RK_COUNT(events), 0);
    for (int i = 0; i < count; i++) {
        hear_seated(lobby, events[i].data.fd);
    }
    for (int i = 0; i < RK_LOBBY_SEATS; i++) {
        int fd = rk_listener_accept(&lobby->listener);
        if (fd < 0) {
            break;
        }
        welcome(lobby, fd);
    }
    int64_t now = rk_now_ms();
    while (rk_lobby_deadline(lobby) <= now) {
        dismiss_oldest(lobby);
    }
}
