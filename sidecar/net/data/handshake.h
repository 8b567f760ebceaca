/* The two messages that open a data link. The sender's hello has a fresh nonce, and the receiver's
 * answer covers that hello. Each ends in an HMAC-SHA256 under the job's link key, which binds the
 * epoch, both slots and both incarnations. So a hello is good for one link in the life of a job,
 * and it is checked before any memory is spent on the connection.
 *
 * The link is encrypted if either end wants that. Both messages' HMACs cover the choice, so nobody
 * on the path can turn encryption off. */
#pragma once

#include "net/credentials.h"

enum {
    RK_DATA_WIRE_VERSION = 2,
    RK_HELLO_SIZE = 72,
    RK_PROOF_SIZE = 32
};

typedef struct {
    uint64_t epoch;
    uint32_t from;
    uint32_t to;
    uint64_t from_incarnation;
    uint64_t to_incarnation;
} rk_link_ends;

typedef struct {
    uint8_t bytes[RK_HELLO_SIZE];
} rk_hello;

typedef struct {
    uint8_t bytes[RK_PROOF_SIZE];
} rk_proof;

/* What holders of the link key can derive from a hello. */
typedef enum {
    RK_ANSWER_PLAIN,     /* the receiver's answer, if frames follow as they are */
    RK_ANSWER_ENCRYPTED, /* its answer, if a TLS handshake follows */
    RK_TLS_KEY           /* the pre-shared key of that handshake, which is never sent */
} rk_hello_use;

rk_hello rk_hello_make(const uint8_t *link_key, const rk_link_ends *ends, bool wants_encryption);

/* What a hello claims, whether or not it is true. The slot may be any number. */
uint32_t rk_hello_sender(const rk_hello *hello);
bool rk_hello_wants_encryption(const rk_hello *hello);

/* True if the hello is of this version and was made with this key for these ends. */
REKNIT_MUST_USE bool rk_hello_check(const rk_hello *hello, const uint8_t *link_key,
                                    const rk_link_ends *ends);

rk_proof rk_hello_derive(const rk_hello *hello, const uint8_t *link_key, rk_hello_use use);

/* Takes the same time wherever they differ. */
REKNIT_MUST_USE bool rk_proof_equal(const rk_proof *a, const rk_proof *b);
