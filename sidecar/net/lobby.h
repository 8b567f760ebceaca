/* Where connections to the data port wait until they have said a whole hello. Their number and
 * their stay are bounded. Strangers cannot crowd out a peer: the kernel holds a connection back
 * until its first bytes come, so a peer is heard as it is accepted and needs no seat. */
#pragma once

#include "net/handshake.h"
#include "net/socket.h"

enum {
    RK_LOBBY_SEATS = 64
};

typedef struct rk_lobby rk_lobby;

typedef struct {
    const char *host;
    uint16_t port;
    int64_t timeout_ms;
    void *context;
    /* Takes over the connection. The hello is not checked yet. */
    void (*greeted)(void *context, int fd, const rk_hello *hello);
} rk_lobby_options;

REKNIT_MUST_USE reknit_status rk_lobby_open(const rk_lobby_options *options, rk_lobby **lobby,
                                            rk_error *error);
void rk_lobby_close(rk_lobby *lobby);
const rk_listener *rk_lobby_listener(const rk_lobby *lobby);

/* Readable for as long as rk_lobby_service has work. */
int rk_lobby_fd(const rk_lobby *lobby);
void rk_lobby_service(rk_lobby *lobby);

/* When rk_lobby_service next has someone to send away, or INT64_MAX. */
int64_t rk_lobby_deadline(const rk_lobby *lobby);
