/* The two messages that open a data link. The dialler's hello has a fresh nonce, and the acceptor's
 * answer covers that hello. Each ends in an HMAC-SHA256 under the link key, which binds the epoch,
 * both slots and both incarnations. So a hello is good for one link in the life of a job. */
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

rk_hello rk_hello_make(const uint8_t *link_key, const rk_link_ends *ends);

/* The slot that a hello claims to come from, which may be any number. */
uint32_t rk_hello_sender(const rk_hello *hello);

/* True if the hello is of this version and was made with this key for these ends. */
REKNIT_MUST_USE bool rk_hello_check(const rk_hello *hello, const uint8_t *link_key,
                                    const rk_link_ends *ends);

/* The acceptor's answer to a good hello. */
rk_proof rk_hello_answer(const rk_hello *hello, const uint8_t *link_key);

/* Takes the same time wherever they differ. */
REKNIT_MUST_USE bool rk_proof_equal(const rk_proof *a, const rk_proof *b);
