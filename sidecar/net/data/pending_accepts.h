/* Where connections to the data port wait until they have said a whole hello. Their number and
 * their stay are bounded. Strangers cannot crowd out a peer: the kernel holds a connection back
 * until its first bytes come, so a peer is heard as it is accepted and needs no seat. */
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
    void (*greeted)(void *context, int fd, const rk_hello *hello);
} rk_pending_accepts_options;

REKNIT_MUST_USE reknit_status rk_pending_accepts_open(const rk_pending_accepts_options *options,
                                                      rk_pending_accepts **pending_accepts,
                                                      rk_error *error);
void rk_pending_accepts_close(rk_pending_accepts *pending_accepts);
const rk_listener *rk_pending_accepts_listener(const rk_pending_accepts *pending_accepts);

/* Readable for as long as rk_pending_accepts_service has work. */
int rk_pending_accepts_fd(const rk_pending_accepts *pending_accepts);
void rk_pending_accepts_service(rk_pending_accepts *pending_accepts);

/* When rk_pending_accepts_service next has someone to send away, or INT64_MAX. */
int64_t rk_pending_accepts_deadline(const rk_pending_accepts *pending_accepts);
