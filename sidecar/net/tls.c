#include "net/tls.h"

#include "net/certificate.h"

/* Left alone, libwebsockets serves only P-384, which costs a second round trip and several times
 * the work: too much for a new leader that every member dials at once. Older members still need it.
 */
#define KEY_EXCHANGES "X25519:P-256:P-384"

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
