#include "net/data/tls_stream.h"

#include <errno.h>
#include <openssl/err.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"
#include "net/certificate.h"

enum {
    READ_BUFFER_SIZE = 4 * RK_TLS_RECORD_SIZE /* fewer system calls; freed while a link is idle */
};

struct rk_tls_stream {
    SSL *ssl;
    rk_proof key;
    bool open;
    bool altered;
    uint64_t written_with_key;
};

static unsigned copy_key(const SSL *ssl, unsigned char *key, unsigned key_size) {
    const rk_tls_stream *stream = SSL_get_app_data(ssl);
    RK_ASSERT(key_size >= RK_PROOF_SIZE);
    memcpy(key, stream->key.bytes, RK_PROOF_SIZE);
    return RK_PROOF_SIZE;
}

static unsigned give_client_key(SSL *ssl, const char *hint, char *identity, unsigned identity_size,
                                unsigned char *key, unsigned key_size) {
    (void)hint;
    rk_text_copy(identity, identity_size, "reknit");
    return copy_key(ssl, key, key_size);
}

static unsigned give_server_key(SSL *ssl, const char *identity, unsigned char *key,
                                unsigned key_size) {
    (void)identity;
    return copy_key(ssl, key, key_size);
}

reknit_status rk_tls_stream_context(SSL_CTX **context, rk_error *error) {
    SSL_CTX *tls = *context = SSL_CTX_new(TLS_method());
    /* With no session tickets, the receiver sends nothing after the handshake. */
    if (!tls || !SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(tls, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set_num_tickets(tls, 0)) {
        rk_error_set_openssl(error, "set up TLS for data links");
        return REKNIT_SYSTEM;
    }
    SSL_CTX_set_psk_client_callback(tls, give_client_key);
    SSL_CTX_set_psk_server_callback(tls, give_server_key);
    /* Frames have lengths, so a stream that is cut short is noticed without TLS's closing alert. */
    SSL_CTX_set_options(tls, SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_mode(tls, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                              SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(tls, 1);
    SSL_CTX_set_default_read_buffer_len(tls, READ_BUFFER_SIZE);
    return REKNIT_OK;
}

rk_tls_stream *rk_tls_stream_create(SSL_CTX *context, int fd, bool is_sender, const rk_proof *key) {
    rk_tls_stream *stream = rk_allocate(1, sizeof *stream);
    *stream = (rk_tls_stream){.ssl = SSL_new(context), .key = *key};
    bool made = stream->ssl && SSL_set_fd(stream->ssl, fd) && SSL_set_app_data(stream->ssl, stream);
    RK_ASSERT(made);
    if (is_sender) {
        /* No authority is trusted, so a receiver that shows a certificate in place of the key
         * fails. A real receiver has no certificate, and so accepts nothing but the key. */
        SSL_set_verify(stream->ssl, SSL_VERIFY_PEER, NULL);
        SSL_set_connect_state(stream->ssl);
    } else {
        SSL_set_accept_state(stream->ssl);
    }
    return stream;
}

void rk_tls_stream_destroy(rk_tls_stream *stream) {
    if (stream) {
        SSL_free(stream->ssl);
        free(stream);
    }
}

bool rk_tls_stream_was_altered(const rk_tls_stream *stream) {
    return stream->altered;
}

/* For a call of OpenSSL's that did not succeed. */
static rk_flow explain(rk_tls_stream *stream, int result, rk_error *error) {
    int cause = errno;
    switch (SSL_get_error(stream->ssl, result)) {
    case SSL_ERROR_WANT_READ:
    case SSL_ERROR_WANT_WRITE:
        return RK_FLOW_BLOCKED;
    case SSL_ERROR_ZERO_RETURN:
        rk_error_set_link_ended(error, 0);
        break;
    case SSL_ERROR_SYSCALL:
        rk_error_set_link_ended(error, cause);
        break;
    default:
        stream->altered = true;
        rk_error_set_openssl(error, "authenticate what was received");
    }
    return RK_FLOW_FAILED;
}

rk_flow rk_tls_stream_handshake(rk_tls_stream *stream, rk_error *error) {
    if (stream->open) {
        return RK_FLOW_DONE;
    }
    ERR_clear_error();
    int result = SSL_do_handshake(stream->ssl);
    stream->open = result == 1;
    return stream->open ? RK_FLOW_DONE : explain(stream, result, error);
}

rk_flow rk_tls_stream_write(rk_tls_stream *stream, const uint8_t *bytes, size_t length,
                            uint64_t *moved, rk_error *error) {
    ERR_clear_error();
    for (size_t done = 0, count = 0; done < length; done += count) {
        if (!SSL_write_ex(stream->ssl, bytes + done, length - done, &count)) {
            return explain(stream, 0, error);
        }
        *moved += count;
        stream->written_with_key += count;
        if (stream->written_with_key >= RK_TLS_REKEY_BYTES) {
            stream->written_with_key = 0;
            int scheduled = SSL_key_update(stream->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
            RK_ASSERT(scheduled);
        }
    }
    return RK_FLOW_DONE;
}

rk_flow rk_tls_stream_read(rk_tls_stream *stream, uint8_t *bytes, size_t length, uint64_t *moved,
                           rk_error *error) {
    ERR_clear_error();
    for (size_t done = 0, count = 0; done < length; done += count) {
        if (!SSL_read_ex(stream->ssl, bytes + done, length - done, &count)) {
            return explain(stream, 0, error);
        }
        *moved += count;
    }
    return RK_FLOW_DONE;
}
