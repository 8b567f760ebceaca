#include "net/tls.h"

#include <openssl/hmac.h>
#include <string.h>
#include <sys/socket.h>

#include "base/text.h"
#include "net/certificate.h"

/* Left alone, libwebsockets serves only P-384, which costs a second round trip and several times
 * the work: too much for a new leader that every member dials at once. */
#define KEY_EXCHANGES "X25519:P-256"

/* Takes the place of chain verification. The handshake itself proves that the peer has the key. */
static int is_own_certificate(X509_STORE_CTX *chain, void *tls) {
    bool same = X509_cmp(X509_STORE_CTX_get0_cert(chain), SSL_CTX_get0_certificate(tls)) == 0;
    X509_STORE_CTX_set_error(chain, same ? X509_V_OK : X509_V_ERR_CERT_REJECTED);
    return same;
}

reknit_status rk_tls_configure(SSL_CTX *tls, const rk_credentials *credentials, rk_error *error) {
    X509 *certificate = rk_certificate_parse(&credentials->certificate);
    EVP_PKEY *key = rk_private_key_parse(&credentials->private_key);
    bool done = tls && certificate && key && SSL_CTX_use_certificate(tls, certificate) &&
                SSL_CTX_use_PrivateKey(tls, key) &&
                SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) &&
                SSL_CTX_set1_groups_list(tls, KEY_EXCHANGES) && SSL_CTX_set_num_tickets(tls, 0);
    EVP_PKEY_free(key);
    X509_free(certificate);
    if (!done) {
        rk_error_set_openssl(error, "use the job's credentials");
        return REKNIT_INVALID;
    }
    SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    SSL_CTX_set_cert_verify_callback(tls, is_own_certificate, tls);
    SSL_CTX_set_mode(tls, SSL_MODE_NO_AUTO_CHAIN | SSL_MODE_RELEASE_BUFFERS);
    return REKNIT_OK;
}

rk_server_name rk_tls_server_name(const rk_credentials *credentials) {
    static const uint8_t label[] = "server name";
    uint8_t digest[EVP_MAX_MD_SIZE];
    bool done = HMAC(EVP_sha256(), credentials->link_key, RK_LINK_KEY_SIZE, label, sizeof label - 1,
                     digest, NULL);
    RK_ASSERT(done);
    rk_server_name name = {""};
    for (size_t i = 0; i < sizeof name.text / 2; i++) {
        rk_text_append(name.text, sizeof name.text, "%02x", digest[i]);
    }
    return name;
}

bool rk_tls_asks_for(int fd, const rk_server_name *name) {
    char first[1024]; /* more than a member's ClientHello */
    ssize_t length = recv(fd, first, sizeof first, MSG_PEEK);
    return length > 0 && (size_t)length < sizeof first &&
           memmem(first, (size_t)length, name->text, strlen(name->text));
}
