#include "webhook/keypair.h"

#include "base/log.h"
#include "common/metrics.h"
#include "net/certificate.h"

/* Whether the file differs from the last time that this was asked. */
static bool has_changed(rk_keypair_file *file) {
    struct stat now = {0};
    (void)stat(file->path, &now); /* a missing file stays zero, and loading says what is wrong */
    bool same = now.st_ino == file->seen.st_ino && now.st_size == file->seen.st_size &&
                now.st_ctim.tv_sec == file->seen.st_ctim.tv_sec &&
                now.st_ctim.tv_nsec == file->seen.st_ctim.tv_nsec;
    file->seen = now;
    return !same;
}

static bool either_has_changed(rk_keypair *keypair) {
    bool certificate = has_changed(&keypair->certificate);
    return has_changed(&keypair->key) || certificate;
}

static reknit_status load(rk_keypair *keypair, rk_error *error) {
    SSL_CTX *fresh = SSL_CTX_new(TLS_server_method());
    if (!fresh || !SSL_CTX_use_certificate_chain_file(fresh, keypair->certificate.path) ||
        !SSL_CTX_use_PrivateKey_file(fresh, keypair->key.path, SSL_FILETYPE_PEM) ||
        !SSL_CTX_check_private_key(fresh)) {
        rk_error_set_openssl(error, "load it with its key");
        rk_error_prefix(error, "%s", keypair->certificate.path);
        SSL_CTX_free(fresh);
        return REKNIT_INVALID;
    }
    SSL_CTX_free(keypair->loaded);
    keypair->loaded = fresh;
    struct tm expiry = {0};
    ASN1_TIME_to_tm(X509_get0_notAfter(SSL_CTX_get0_certificate(fresh)), &expiry);
    rk_metrics_note_certificate(timegm(&expiry));
    return REKNIT_OK;
}

reknit_status rk_keypair_open(rk_keypair *keypair, const char *directory, rk_error *error) {
    *keypair = (rk_keypair){0};
    snprintf(keypair->certificate.path, PATH_MAX, "%s/tls.crt", directory);
    snprintf(keypair->key.path, PATH_MAX, "%s/tls.key", directory);
    either_has_changed(keypair);
    return load(keypair, error);
}

void rk_keypair_close(rk_keypair *keypair) {
    SSL_CTX_free(keypair->loaded);
    keypair->loaded = NULL;
}

static int present(SSL *connection, void *context) {
    rk_keypair *keypair = context;
    if (either_has_changed(keypair)) {
        rk_error error;
        if (load(keypair, &error) == REKNIT_OK) {
            rk_log(RK_INFO, "certificate_reloaded", NULL, "serving the new certificate");
        } else {
            rk_log(RK_WARN, "certificate_kept", NULL, "still serving the old one: %s", error.text);
        }
    }
    STACK_OF(X509) *chain = NULL;
    SSL_CTX_get0_chain_certs(keypair->loaded, &chain);
    SSL_certs_clear(connection);
    return SSL_use_cert_and_key(connection, SSL_CTX_get0_certificate(keypair->loaded),
                                SSL_CTX_get0_privatekey(keypair->loaded), chain, 1);
}

void rk_keypair_attach(rk_keypair *keypair, SSL_CTX *server) {
    SSL_CTX_set_cert_cb(server, present, keypair);
}
