/* TLS between the members of a job. */
#pragma once

#include <openssl/ssl.h>

#include "net/credentials.h"

/* Makes a context, for either end, present the job's certificate and demand that very certificate
 * of the other end. No authority, host name or clock has a say. */
REKNIT_MUST_USE reknit_status rk_tls_configure(SSL_CTX *tls, const rk_credentials *credentials,
                                               rk_error *error);
