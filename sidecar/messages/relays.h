/* One trainer's relayed sockets. What it writes is logged as messages, and what its peer wrote is
 * fetched and passed on, so a program that speaks its own protocol is replayed like any other. */
#pragma once

#include "messages/message_call.h"

typedef struct rk_relay rk_relay;

typedef struct {
    rk_message_context *context;
    int epoll; /* -1 while there is no relay */
    rk_relay *first;
    uint64_t segment; /* the one that the trainer is in */
    bool throttled;   /* it leaves written bytes unread, and must be driven again in time */
} rk_relays;

/* Takes `fd` over, unless it fails. */
REKNIT_MUST_USE reknit_status rk_relays_add(rk_relays *relays, const rk_session *session, int fd,
                                            uint32_t peer, rk_error *error);

/* What to poll, or -1. */
int rk_relays_fd(const rk_relays *relays);

/* Only while the member is RK_LIVE. The failure is RESTART if only a rollback can help. */
REKNIT_MUST_USE reknit_status rk_relays_drive(rk_relays *relays, const rk_session *session,
                                              bool *moved, rk_error *error);

/* Before the trainer goes on from a load or a checkpoint. */
REKNIT_MUST_USE reknit_status rk_relays_begin_segment(rk_relays *relays, rk_error *error);

/* Leaves them as for a new session. */
void rk_relays_close(rk_relays *relays);
