/* The certificate that the webhook serves. It follows tls.crt and tls.key in a directory, which are
 * looked at for each handshake. While they are not a valid pair, the last valid one is served. */
#pragma once

#include <limits.h>
#include <openssl/ssl.h>
#include <sys/stat.h>

#include "base/status.h"

typedef struct {
    char path[PATH_MAX];
    struct stat seen;
} rk_keypair_file;

typedef struct {
    rk_keypair_file certificate;
    rk_keypair_file key;
    SSL_CTX *loaded;
} rk_keypair;

REKNIT_MUST_USE reknit_status rk_keypair_open(rk_keypair *keypair, const char *directory,
                                              rk_error *error);
void rk_keypair_close(rk_keypair *keypair);

/* `keypair` must outlive the connections of `server`, which one thread must drive. */
void rk_keypair_attach(rk_keypair *keypair, SSL_CTX *server);
