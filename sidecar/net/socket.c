#include "net/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/signature.h"

enum {
    WANTED_DESCRIPTORS = 8 * RK_MAX_WORKERS,
    MIN_PROBES = 2, /* one lost packet must not fail a link */
    USUAL_PROBES = 8,
    MAX_PROBE_INTERVAL_S = 3600
};

reknit_status rk_address_parse(const char *host, uint16_t port, rk_address *address,
                               rk_error *error) {
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    if (inet_pton(AF_INET, host, &v4.sin_addr) == 1) {
        *address = (rk_address){.v4 = v4, .length = sizeof v4};
    } else if (inet_pton(AF_INET6, host, &v6.sin6_addr) == 1) {
        *address = (rk_address){.v6 = v6, .length = sizeof v6};
    } else {
        return RK_FAIL(error, REKNIT_INVALID, "\"%s\" is not an IPv4 or IPv6 address", host);
    }
    return REKNIT_OK;
}

bool rk_host_is_loopback(const char *host) {
    rk_address address;
    rk_error ignored;
    if (rk_address_parse(host, 0, &address, &ignored) != REKNIT_OK) {
        return false;
    }
    return address.any.sa_family == AF_INET
               ? ntohl(address.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr);
}

static in_port_t *port_of(rk_address *address) {
    return address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port;
}

static void set_option(int fd, int level, int name, int value) {
    (void)setsockopt(fd, level, name, &value, sizeof value);
}

/* Accepted sockets inherit their listener's options. */
static int open_socket(const rk_address *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    }
    return fd;
}

/* Container runtimes may start a process with a soft limit of 1024. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < WANTED_DESCRIPTORS) {
        limit.rlim_cur = RK_MIN(limit.rlim_max, WANTED_DESCRIPTORS);
        (void)setrlimit(RLIMIT_NOFILE, &limit);
    }
}

reknit_status rk_listener_open(rk_listener *listener, const char *host, uint16_t port,
                               rk_error *error) {
    *listener = (rk_listener){.fd = -1, .reserve = -1};
    rk_address *address = &listener->address;
    RK_TRY(rk_address_parse(host, port, address, error));
    raise_descriptor_limit();
    listener->fd = open_socket(address);
    if (listener->fd < 0) {
        return RK_FAIL_ERRNO(error, "cannot make a socket for %s", host);
    }
    set_option(listener->fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(listener->fd, &address->any, address->length) != 0 ||
        listen(listener->fd, SOMAXCONN) != 0 ||
        getsockname(listener->fd, &address->any, &address->length) != 0) {
        rk_error_set_errno(error, "cannot listen on %s port %u", host, port);
        rk_listener_close(listener);
        return REKNIT_SYSTEM;
    }
    listener->reserve = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
    listener->port = ntohs(*port_of(address));
    return REKNIT_OK;
}

void rk_close_if_open(int *fd) {
    if (*fd >= 0) {
        close(*fd);
        *fd = -1;
    }
}

void rk_listener_close(rk_listener *listener) {
    rk_close_if_open(&listener->reserve);
    rk_close_if_open(&listener->fd);
}

void rk_listener_defer(const rk_listener *listener, int64_t timeout_ms) {
    set_option(listener->fd, IPPROTO_TCP, TCP_DEFER_ACCEPT,
               (int)RK_MIN(timeout_ms / 1000 + 1, INT16_MAX));
}

/* A client left waiting would keep the listener readable, and its loop spinning. */
static void refuse_next(rk_listener *listener) {
    rk_close_if_open(&listener->reserve);
    int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
    rk_close_if_open(&fd);
    listener->reserve = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
}

int rk_listener_accept(rk_listener *listener) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        refuse_next(listener);
    }
    return fd;
}

static bool bind_to_host(int fd, rk_address host) {
    *port_of(&host) = 0;
    /* Leaves the port to connect, which can use one port towards many peers. */
    set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    return bind(fd, &host.any, host.length) == 0;
}

reknit_status rk_socket_dial(const rk_address *from, const rk_address *to, int *fd,
                             rk_error *error) {
    *fd = open_socket(to);
    if (*fd < 0) {
        return RK_FAIL_ERRNO(error, "cannot make a socket");
    }
    bool same_family = from->any.sa_family == to->any.sa_family;
    if ((same_family && !bind_to_host(*fd, *from)) ||
        (connect(*fd, &to->any, to->length) != 0 && errno != EINPROGRESS)) {
        rk_error_set_errno(error, "cannot connect");
        rk_close_if_open(fd);
        return REKNIT_UNAVAILABLE;
    }
    return REKNIT_OK;
}

void rk_socket_keep_alive(int fd, int64_t timeout_ms) {
    int64_t seconds = (timeout_ms + 999) / 1000;
    int64_t interval = RK_MIN(RK_MAX(seconds / USUAL_PROBES, 1), MAX_PROBE_INTERVAL_S);
    /* One interval passes before the first probe, and one after each. */
    int64_t probes = RK_MIN(RK_MAX((seconds - 1) / interval, MIN_PROBES), INT8_MAX);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, (int)interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, (int)interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, (int)probes);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void rk_socket_set_receive_buffer(int fd, int bytes) {
    set_option(fd, SOL_SOCKET, SO_RCVBUF, bytes);
}

void rk_socket_cork(int fd, bool corked) {
    set_option(fd, IPPROTO_TCP, TCP_CORK, corked);
}

int rk_socket_error(int fd) {
    int pending = 0;
    socklen_t length = sizeof pending;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &pending, &length) == 0 ? pending : errno;
}

void rk_socket_abort(int fd) {
    struct linger at_once = {.l_onoff = 1, .l_linger = 0};
    (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    close(fd);
}

bool rk_socket_would_block(void) {
    return errno == EAGAIN || errno == EINTR;
}
