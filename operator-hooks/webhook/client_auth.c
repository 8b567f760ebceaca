#include "webhook/client_auth.h"

#include <string.h>

#include "net/certificate.h"

reknit_status rk_client_auth_open(rk_client_auth *auth, const char *authority_file,
                                  const char *common_name, rk_error *error) {
    *auth = (rk_client_auth){.common_name = common_name};
    if (!authority_file) {
        return REKNIT_OK;
    }
    auth->authorities = X509_STORE_new();
    if (!auth->authorities || !X509_STORE_load_file(auth->authorities, authority_file)) {
        rk_error_set_openssl(error, "load the callers' CA");
        rk_error_prefix(error, "%s", authority_file);
        rk_client_auth_close(auth);
        return REKNIT_INVALID;
    }
    /* An intermediate CA needs no root beside it, as elsewhere in Kubernetes. */
    X509_STORE_set_flags(auth->authorities, X509_V_FLAG_PARTIAL_CHAIN);
    return REKNIT_OK;
}

void rk_client_auth_close(rk_client_auth *auth) {
    X509_STORE_free(auth->authorities);
    auth->authorities = NULL;
}

/* The connection keeps the result, so that a refusal can give its cause over HTTP. */
static int verify_later(int valid, X509_STORE_CTX *chain) {
    (void)valid;
    (void)chain;
    return 1;
}

void rk_client_auth_attach(const rk_client_auth *auth, SSL_CTX *server) {
    if (auth->authorities) {
        RK_ASSERT(SSL_CTX_set1_verify_cert_store(server, auth->authorities) == 1);
        SSL_CTX_set_verify(server, SSL_VERIFY_PEER, verify_later);
        /* A resumed session would show no certificate, and could outlive it. */
        SSL_CTX_set_session_cache_mode(server, SSL_SESS_CACHE_OFF);
        SSL_CTX_set_options(server, SSL_OP_NO_TICKET);
    }
}

static bool is_named(const X509 *certificate, const char *name) {
    const X509_NAME *subject = X509_get_subject_name(certificate);
    const X509_NAME_ENTRY *entry =
        X509_NAME_get_entry(subject, X509_NAME_get_index_by_NID(subject, NID_commonName, -1));
    unsigned char *text = NULL;
    int length = entry ? ASN1_STRING_to_UTF8(&text, X509_NAME_ENTRY_get_data(entry)) : -1;
    bool same = length >= 0 && (size_t)length == strlen(name) && strcmp((char *)text, name) == 0;
    OPENSSL_free(text);
    return same;
}

reknit_status rk_client_auth_check(const rk_client_auth *auth, const SSL *connection,
                                   rk_error *error) {
    if (!auth->authorities) {
        return REKNIT_OK;
    }
    const X509 *certificate = SSL_get0_peer_certificate(connection);
    if (!certificate) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "Reknit's webhook wants a client certificate, and got none; the API server "
                       "takes its own from --admission-control-config-file");
    }
    long result = SSL_get_verify_result(connection);
    if (result != X509_V_OK) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "Reknit's webhook does not trust the client certificate: %s",
                       X509_verify_cert_error_string(result));
    }
    if (auth->common_name && !is_named(certificate, auth->common_name)) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "Reknit's webhook wants a client certificate with another common name");
    }
    return REKNIT_OK;
}
