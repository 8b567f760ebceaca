/* The dialling end of a data link: it sends its hello, checks the answer, makes a TLS handshake if
 * the link is encrypted, and then only writes. */
#pragma once

#include "net/data/frame.h"
#include "net/data/tls_stream.h"

typedef struct {
    int fd;
    uint64_t epoch;
    const uint8_t *link_key;
    SSL_CTX *tls_context;
    bool writable;      /* false once the socket is known to be full, until the next event */
    bool can_zero_copy; /* false once the kernel has refused sendfile */

    rk_hello hello;
    size_t hello_sent;
    rk_proof answer;
    size_t answer_received;
    rk_tls_stream *tls; /* NULL unless the answer has asked for encryption */
    bool open;          /* the peer is authenticated, and frames may be sent */

    rk_buffer header; /* of the frame under way */
    uint64_t sent;    /* of its header and payload */
} rk_sender;

/* `fd` is connecting, and remains the caller's to close. The key and the context must stay. */
rk_sender *rk_sender_create(int fd, const rk_hello *hello, uint64_t epoch, const uint8_t *link_key,
                            SSL_CTX *tls_context);
void rk_sender_destroy(rk_sender *sender);

/* Acts on the socket's edge-triggered epoll events. Fails if the link has. */
REKNIT_MUST_USE reknit_status rk_sender_on_events(rk_sender *sender, uint32_t events,
                                                  rk_error *error);

/* Until it is done, repeat it with the same frame and payload. */
rk_flow rk_sender_send(rk_sender *sender, const rk_frame *frame, rk_payload payload,
                       rk_error *error);
