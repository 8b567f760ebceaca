/* TLS 1.3 on a data link, with AES-128-GCM. The two ends authenticate each other by a pre-shared
 * key that is this link's alone, so there are no certificates. The socket is non-blocking. */
#pragma once

#include <openssl/ssl.h>

#include "net/data/flow.h"
#include "net/data/handshake.h"

enum {
    RK_TLS_RECORD_SIZE = SSL3_RT_MAX_PLAIN_LENGTH,
    /* AES-GCM is safe for some hundreds of GB under one key, which a link can carry in minutes. */
    RK_TLS_REKEY_BYTES = 64 << 20
};

typedef struct rk_tls_stream rk_tls_stream;

/* For all of a member's links, in both directions. Free it with SSL_CTX_free. */
REKNIT_MUST_USE reknit_status rk_tls_stream_context(SSL_CTX **context, rk_error *error);

/* `fd` remains the caller's to close. */
rk_tls_stream *rk_tls_stream_create(SSL_CTX *context, int fd, bool is_sender, const rk_proof *key);
void rk_tls_stream_destroy(rk_tls_stream *stream);

/* True once it has failed for bytes that the other end cannot have sent. */
bool rk_tls_stream_was_altered(const rk_tls_stream *stream);

/* Repeat it at each event of the socket until it is done, which it then stays. */
rk_flow rk_tls_stream_handshake(rk_tls_stream *stream, rk_error *error);

/* These two add to `*moved` what they move, and are done when that is all of `length`. A write that
 * is blocked must be taken up with the same bytes, and with no fewer. A read gives only bytes whose
 * integrity has been checked. */
rk_flow rk_tls_stream_write(rk_tls_stream *stream, const uint8_t *bytes, size_t length,
                            uint64_t *moved, rk_error *error);
rk_flow rk_tls_stream_read(rk_tls_stream *stream, uint8_t *bytes, size_t length, uint64_t *moved,
                           rk_error *error);
