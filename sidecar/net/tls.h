/* Mutual TLS for the control links between the members of a job. */
#pragma once

#include <openssl/ssl.h>

#include "net/credentials.h"

/* Makes a context, for either end, present the job's certificate and demand that very certificate
 * of the other end. No authority, host name or clock has a say. */
REKNIT_MUST_USE reknit_status rk_tls_configure(SSL_CTX *tls, const rk_credentials *credentials,
                                               rk_error *error);

/* The name that members ask each other for (SNI). It comes from the job's link key, so others
 * cannot guess it. It travels in the clear, and so is a hint that a client is a member, but no
 * proof. */
typedef struct {
    char text[33];
} rk_server_name;

rk_server_name rk_tls_server_name(const rk_credentials *credentials);

/* Whether the bytes that a new connection has brought so far are few, and have that name. They stay
 * unread. */
bool rk_tls_asks_for(int fd, const rk_server_name *name);
