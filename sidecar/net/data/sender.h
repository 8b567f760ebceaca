/* The dialling end of a data link: it proves itself, checks the answer, and then only writes. */
#pragma once

#include "net/data/flow.h"
#include "net/data/frame.h"
#include "net/data/handshake.h"

typedef struct {
    int fd;
    uint64_t epoch;
    bool writable; /* false once the socket is known to be full, until the next event */
    bool may_lend; /* false once the kernel has refused */

    rk_hello hello;
    size_t hello_sent;
    rk_proof expected;
    rk_proof answer;
    size_t answer_received;
    bool proven;

    rk_buffer header; /* of the frame under way */
    uint64_t sent;    /* of its header and payload */
} rk_sender;

/* `fd` is connecting, and remains the caller's to close. */
rk_sender *rk_sender_create(int fd, const uint8_t *link_key, const rk_link_ends *ends);
void rk_sender_destroy(rk_sender *sender);

/* Acts on the socket's edge-triggered epoll events. Fails if the link has. */
REKNIT_MUST_USE reknit_status rk_sender_notice(rk_sender *sender, uint32_t events, rk_error *error);

/* Until it is done, repeat it with the same frame and payload. */
rk_flow rk_sender_send(rk_sender *sender, const rk_frame *frame, rk_payload payload,
                       rk_error *error);
