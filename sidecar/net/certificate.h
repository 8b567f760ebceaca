/* Making and checking certificates. */
#pragma once

#include "base/buffer.h"

/* Appends, as PEM, a new P-256 key and a certificate signed by it, which is its own authority and
 * serves both ends of TLS. `alternative_names` is NULL or like "DNS:a.example,IP:127.0.0.1". */
REKNIT_MUST_USE reknit_status rk_certificate_create(const char *common_name,
                                                    const char *alternative_names,
                                                    rk_buffer *certificate, rk_buffer *private_key,
                                                    rk_error *error);

/* Both are NULL unless the buffer is PEM of that kind. The caller frees the result. */
struct x509_st *rk_certificate_parse(const rk_buffer *certificate);
struct evp_pkey_st *rk_private_key_parse(const rk_buffer *private_key);

/* INVALID unless both are PEM and the key is the certificate's. */
REKNIT_MUST_USE reknit_status rk_certificate_check(const rk_buffer *certificate,
                                                   const rk_buffer *private_key, rk_error *error);

/* Says that `action` failed, with the cause from OpenSSL's queue, which it empties. */
void rk_error_set_openssl(rk_error *error, const char *action);
