/* TCP sockets on IP literals. All are non-blocking, close on exec and send without delay. */
#pragma once

#include <netinet/in.h>

#include "base/status.h"

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t length;
} rk_address;

/* INVALID unless `host` is an IPv4 or IPv6 literal. */
REKNIT_MUST_USE reknit_status rk_address_parse(const char *host, uint16_t port, rk_address *address,
                                               rk_error *error);

/* True for a literal in 127.0.0.0/8, or ::1. */
bool rk_host_is_loopback(const char *host);

typedef struct {
    int fd;
    int reserve; /* closed to accept and refuse a client when descriptors have run out */
    rk_address address;
    uint16_t port;
} rk_listener;

/* Also raises the process's limit on descriptors, if it may, to what the largest job needs. */
REKNIT_MUST_USE reknit_status rk_listener_open(rk_listener *listener, const char *host,
                                               uint16_t port, rk_error *error);
void rk_listener_close(rk_listener *listener);

/* The kernel holds a connection back until its first bytes come, or for at least this long. */
void rk_listener_defer(const rk_listener *listener, int64_t timeout_ms);

/* The next connection, or -1. A listener that stays readable deserves another call. */
int rk_listener_accept(rk_listener *listener);

/* Starts to connect from the host of `from`, whose port does not matter. */
REKNIT_MUST_USE reknit_status rk_socket_dial(const rk_address *from, const rk_address *to, int *fd,
                                             rk_error *error);

/* While all that it sent is acknowledged, the socket fails once the other kernel has been silent
 * for about this long. The kernel counts in seconds, and it takes at least three. */
void rk_socket_keep_alive(int fd, int64_t timeout_ms);

/* While it is corked, a socket sends only full packets. */
void rk_socket_cork(int fd, bool corked);

/* Takes the socket's pending errno, or 0. */
int rk_socket_error(int fd);

/* Closes with a reset, which drops what is queued and leaves nothing in TIME_WAIT. */
void rk_socket_abort(int fd);

/* True if errno says only that the call should be repeated later. */
bool rk_socket_would_block(void);

/* Leaves -1. */
void rk_close_if_open(int *fd);

/* The kernel then stops tuning the buffer's size. */
void rk_socket_set_receive_buffer(int fd, int bytes);
