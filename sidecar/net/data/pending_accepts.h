/* The data port's listener, and the accepted connections whose hello is not yet complete. Their
 * number and their time are bounded. Other clients cannot displace a peer: the kernel defers a
 * connection until its first bytes come, so a peer's hello is read as soon as it is accepted. */
#pragma once

#include "net/data/handshake.h"
#include "net/socket.h"

enum {
    RK_MAX_PENDING_ACCEPTS = 64
};

typedef struct rk_pending_accepts rk_pending_accepts;

typedef struct {
    const char *host;
    uint16_t port;
    int64_t timeout_ms;
    void *context;
    /* Takes over the connection. The hello is not checked yet. */
    void (*on_hello)(void *context, int fd, const rk_hello *hello);
} rk_pending_accepts_options;

REKNIT_MUST_USE reknit_status rk_pending_accepts_open(const rk_pending_accepts_options *options,
                                                      rk_pending_accepts **accepts,
                                                      rk_error *error);
void rk_pending_accepts_close(rk_pending_accepts *accepts);
const rk_listener *rk_pending_accepts_listener(const rk_pending_accepts *accepts);

/* Readable for as long as rk_pending_accepts_service has work. */
int rk_pending_accepts_fd(const rk_pending_accepts *accepts);
void rk_pending_accepts_service(rk_pending_accepts *accepts);

/* When the next connection times out, or INT64_MAX. */
int64_t rk_pending_accepts_deadline(const rk_pending_accepts *accepts);
