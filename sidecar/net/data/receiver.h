/* The accepting end of a data link, after its hello. But for a TLS handshake, it only reads. */
#pragma once

#include "net/data/frame.h"
#include "net/data/tls_stream.h"

enum {
    RK_READ_AHEAD_SIZE = 16 * 1024
};

typedef struct {
    int fd;
    uint64_t epoch;
    rk_tls_stream *tls; /* NULL on a plain link */
    bool readable;      /* false once the socket is known to be empty, until the next event */
    bool ended;         /* nothing more will be read */

    bool has_frame;
    rk_frame frame;
    uint64_t received; /* of its payload */

    /* Bytes read ahead, so that one system call brings a small frame whole. */
    size_t ahead_start;
    uint64_t ahead_length;
    uint8_t ahead[RK_READ_AHEAD_SIZE];
} rk_receiver;

/* Takes over `tls`, which may be NULL. `fd` remains the caller's to close. */
rk_receiver *rk_receiver_create(int fd, uint64_t epoch, rk_tls_stream *tls);
void rk_receiver_destroy(rk_receiver *receiver);

/* Acts on the socket's edge-triggered epoll events. Fails if the link has, but what had arrived
 * can still be read. */
REKNIT_MUST_USE reknit_status rk_receiver_on_events(rk_receiver *receiver, uint32_t events,
                                                    rk_error *error);

/* Done once `frame` is the next frame. */
rk_flow rk_receiver_peek(rk_receiver *receiver, rk_error *error);

/* Takes that frame's payload. Until it is done, repeat it with the same `payload`. */
rk_flow rk_receiver_receive(rk_receiver *receiver, uint8_t *payload, rk_error *error);
