#include "net/data/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <string.h>

/* A hello is: magic, version (2 bytes), whether it wants encryption (2 bytes), from, to, epoch,
 * nonce, proof. */
static const char magic[4] = {'R', 'K', 'N', 'T'};

enum {
    ENCRYPTION_AT = 6,
    SENDER_AT = 8,
    NONCE_AT = 24,
    NONCE_SIZE = 16,
    PROOF_AT = NONCE_AT + NONCE_SIZE
};

_Static_assert(PROOF_AT + RK_PROOF_SIZE == RK_HELLO_SIZE, "the layout of a hello");

static rk_proof prove(const uint8_t *link_key, const uint8_t *bytes, size_t length) {
    rk_proof proof;
    bool done = HMAC(EVP_sha256(), link_key, RK_LINK_KEY_SIZE, bytes, length, proof.bytes, NULL);
    RK_ASSERT(done);
    return proof;
}

static rk_hello hello_with(const uint8_t *nonce, const uint8_t *link_key, const rk_link_ends *ends,
                           bool wants_encryption) {
    rk_buffer claim = {0};
    rk_put_bytes(&claim, magic, sizeof magic);
    rk_put_u16(&claim, RK_DATA_WIRE_VERSION);
    rk_put_u16(&claim, wants_encryption);
    rk_put_u32(&claim, ends->from);
    rk_put_u32(&claim, ends->to);
    rk_put_u64(&claim, ends->epoch);
    rk_put_bytes(&claim, nonce, NONCE_SIZE);
    RK_ASSERT(claim.length == PROOF_AT);
    /* Both ends know these, so they are proved but not sent. They also make the claim shorter
     * than a hello, so that its proof cannot pass for anything derived from one. */
    rk_put_u64(&claim, ends->from_incarnation);
    rk_put_u64(&claim, ends->to_incarnation);

    rk_hello hello;
    rk_proof proof = prove(link_key, claim.data, claim.length);
    memcpy(hello.bytes, claim.data, PROOF_AT);
    memcpy(hello.bytes + PROOF_AT, proof.bytes, RK_PROOF_SIZE);
    rk_buffer_free(&claim);
    return hello;
}

rk_hello rk_hello_make(const uint8_t *link_key, const rk_link_ends *ends, bool wants_encryption) {
    uint8_t nonce[NONCE_SIZE];
    int drawn = RAND_bytes(nonce, sizeof nonce);
    RK_ASSERT(drawn == 1);
    return hello_with(nonce, link_key, ends, wants_encryption);
}

uint32_t rk_hello_sender(const rk_hello *hello) {
    rk_reader reader = rk_reader_of(hello->bytes + SENDER_AT, sizeof(uint32_t));
    return rk_get_u32(&reader);
}

bool rk_hello_wants_encryption(const rk_hello *hello) {
    return hello->bytes[ENCRYPTION_AT] != 0;
}

bool rk_hello_check(const rk_hello *hello, const uint8_t *link_key, const rk_link_ends *ends) {
    rk_hello expected =
        hello_with(hello->bytes + NONCE_AT, link_key, ends, rk_hello_wants_encryption(hello));
    return CRYPTO_memcmp(hello->bytes, expected.bytes, RK_HELLO_SIZE) == 0;
}

rk_proof rk_hello_derive(const rk_hello *hello, const uint8_t *link_key, rk_hello_use use) {
    uint8_t input[RK_HELLO_SIZE + 1];
    memcpy(input, hello->bytes, RK_HELLO_SIZE);
    input[RK_HELLO_SIZE] = (uint8_t)use;
    return prove(link_key, input, sizeof input);
}

bool rk_proof_equal(const rk_proof *a, const rk_proof *b) {
    return CRYPTO_memcmp(a->bytes, b->bytes, RK_PROOF_SIZE) == 0;
}
