/* Who may send reviews: whoever has a client certificate from one authority. A handshake succeeds
 * without one, since the kubelet's probes have none, so each review must be checked. */
#pragma once

#include <openssl/ssl.h>

#include "base/status.h"

typedef struct {
    X509_STORE *authorities; /* NULL: anybody may */
    const char *common_name; /* NULL: any */
} rk_client_auth;

/* `authority_file` is PEM, and is read once. Either text may be NULL, and `common_name` is kept. */
REKNIT_MUST_USE reknit_status rk_client_auth_open(rk_client_auth *auth, const char *authority_file,
                                                  const char *common_name, rk_error *error);
void rk_client_auth_close(rk_client_auth *auth);

/* Makes `server` ask its callers for a certificate. */
void rk_client_auth_attach(const rk_client_auth *auth, SSL_CTX *server);

/* INVALID, with words for the caller, unless it may send a review. */
REKNIT_MUST_USE reknit_status rk_client_auth_check(const rk_client_auth *auth,
                                                   const SSL *connection, rk_error *error);
