/* Control links: binary WebSocket messages over mutual TLS, on libwebsockets. One thread uses it;
 * only rk_control_wake is for others. */
#pragma once

#include "net/credentials.h"

/* The WebSocket subprotocol. Its number changes when older members could not follow. */
#define RK_CONTROL_PROTOCOL "reknit.v2"

enum {
    RK_MAX_CONTROL_MESSAGE = 2 * 1024 * 1024,
    RK_MAX_HANDSHAKES = 32 /* under way at once by the job's members, and as many by others */
};

typedef struct rk_control rk_control;

/* Links are numbered from 1 as they are dialled or accepted, and a number is never used again.
 * Handlers run only inside rk_control_service, and may dial, send and hang up. */
typedef struct {
    const char *host; /* the IP literal to listen on */
    uint16_t port;    /* 0 for any */
    uint32_t workers; /* of the job, which bounds the handshakes that may wait */
    const rk_credentials *credentials;
    void *context;
    void (*message)(void *context, uint64_t link, const uint8_t *bytes, size_t length);
    /* The link failed to open, or has ended. Not called after rk_control_hang_up. */
    void (*closed)(void *context, uint64_t link);
} rk_control_options;

REKNIT_MUST_USE reknit_status rk_control_open(const rk_control_options *options,
                                              rk_control **control, rk_error *error);
void rk_control_close(rk_control *control);
uint16_t rk_control_port(const rk_control *control);

/* Sleeps until there is work, a wake or the timeout, and does that work. It may return early.
 * With a timeout of 0 or less it does not sleep. */
void rk_control_service(rk_control *control, int64_t timeout_ms);
void rk_control_wake(rk_control *control);

/* An open link is never closed for being silent: that is for the protocol to judge. */
uint64_t rk_control_dial(rk_control *control, const char *host, uint16_t port);

/* Copies and queues the message, also on a link that is still opening. A link that has ended
 * ignores it, and one with too much queued ends. */
void rk_control_send(rk_control *control, uint64_t link, const void *bytes, size_t length);

/* An open link first gets a moment to send what is queued, as all do in rk_control_close. */
void rk_control_hang_up(rk_control *control, uint64_t link);
