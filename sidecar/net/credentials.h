/* A job's credentials: one self-signed certificate that every member presents and alone trusts,
 * and the key with which data links prove membership. */
#pragma once

#include "base/buffer.h"

/* The keys of the job's Secret, and so the files of its directory. */
#define RK_CERTIFICATE_FILE "tls.crt"
#define RK_PRIVATE_KEY_FILE "tls.key"
#define RK_LINK_KEY_FILE "link.key"

enum {
    RK_LINK_KEY_SIZE = 32
};

typedef struct {
    rk_buffer certificate; /* PEM */
    rk_buffer private_key; /* PEM */
    uint8_t link_key[RK_LINK_KEY_SIZE];
} rk_credentials;

REKNIT_MUST_USE reknit_status rk_credentials_create(rk_credentials *credentials, rk_error *error);
REKNIT_MUST_USE reknit_status rk_credentials_save(const rk_credentials *credentials,
                                                  const char *directory, rk_error *error);
REKNIT_MUST_USE reknit_status rk_credentials_load(rk_credentials *credentials,
                                                  const char *directory, rk_error *error);
void rk_credentials_free(rk_credentials *credentials);
