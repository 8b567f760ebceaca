#include "net/certificate.h"

#include <limits.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

enum {
    SERIAL_BITS = 127,
    SKEW_DAYS = 1, /* the clocks of other nodes may be behind */
    LIFETIME_DAYS = 20 * 365
};

void rk_error_set_openssl(rk_error *error, const char *action) {
    const char *cause = ERR_reason_error_string(ERR_peek_error());
    rk_error_set(error, "cannot %s: %s", action, cause ? cause : "OpenSSL gave no reason");
    ERR_clear_error();
}

static bool set_serial(X509 *certificate) {
    BIGNUM *serial = BN_new();
    bool done = serial && BN_rand(serial, SERIAL_BITS, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) &&
                BN_to_ASN1_INTEGER(serial, X509_get_serialNumber(certificate));
    BN_free(serial);
    return done;
}

static bool set_name(X509 *certificate, const char *common_name) {
    X509_NAME *name = X509_get_subject_name(certificate);
    return X509_NAME_add_entry_by_NID(name, NID_commonName, MBSTRING_UTF8,
                                      (const unsigned char *)common_name, -1, -1, 0) &&
           X509_set_issuer_name(certificate, name);
}

static bool add_extension(X509 *certificate, int kind, const char *value) {
    X509V3_CTX context = {0};
    X509V3_set_ctx(&context, certificate, certificate, NULL, NULL, 0);
    X509_EXTENSION *extension = X509V3_EXT_nconf_nid(NULL, &context, kind, value);
    bool done = extension && X509_add_ext(certificate, extension, -1);
    X509_EXTENSION_free(extension);
    return done;
}

static bool fill(X509 *certificate, EVP_PKEY *key, const char *common_name, const char *names) {
    return X509_set_version(certificate, X509_VERSION_3) && set_serial(certificate) &&
           set_name(certificate, common_name) && X509_set_pubkey(certificate, key) &&
           X509_time_adj_ex(X509_getm_notBefore(certificate), -SKEW_DAYS, 0, NULL) &&
           X509_time_adj_ex(X509_getm_notAfter(certificate), LIFETIME_DAYS, 0, NULL) &&
           add_extension(certificate, NID_basic_constraints, "critical,CA:TRUE") &&
           add_extension(certificate, NID_key_usage, "critical,digitalSignature,keyCertSign") &&
           add_extension(certificate, NID_ext_key_usage, "serverAuth,clientAuth") &&
           add_extension(certificate, NID_subject_key_identifier, "hash") &&
           (!names || add_extension(certificate, NID_subject_alt_name, names)) &&
           X509_sign(certificate, key, EVP_sha256()) > 0;
}

static void put_contents(rk_buffer *buffer, BIO *memory) {
    char *bytes = NULL;
    long length = BIO_get_mem_data(memory, &bytes);
    rk_put_bytes(buffer, bytes, (size_t)length);
}

reknit_status rk_certificate_create(const char *common_name, const char *alternative_names,
                                    rk_buffer *certificate, rk_buffer *private_key,
                                    rk_error *error) {
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
    X509 *made = X509_new();
    BIO *certificate_pem = BIO_new(BIO_s_mem());
    BIO *key_pem = BIO_new(BIO_s_mem());
    bool done = key && made && certificate_pem && key_pem &&
                fill(made, key, common_name, alternative_names) &&
                PEM_write_bio_X509(certificate_pem, made) &&
                PEM_write_bio_PrivateKey(key_pem, key, NULL, NULL, 0, NULL, NULL);
    if (done) {
        put_contents(certificate, certificate_pem);
        put_contents(private_key, key_pem);
    } else {
        rk_error_set_openssl(error, "make a certificate");
    }
    BIO_free(key_pem);
    BIO_free(certificate_pem);
    X509_free(made);
    EVP_PKEY_free(key);
    return done ? REKNIT_OK : REKNIT_SYSTEM;
}

static BIO *source_of(const rk_buffer *pem) {
    return BIO_new_mem_buf(rk_buffer_text(pem), (int)RK_MIN(pem->length, INT_MAX));
}

X509 *rk_certificate_parse(const rk_buffer *certificate) {
    BIO *source = source_of(certificate);
    X509 *parsed = source ? PEM_read_bio_X509(source, NULL, NULL, NULL) : NULL;
    BIO_free(source);
    return parsed;
}

EVP_PKEY *rk_private_key_parse(const rk_buffer *private_key) {
    char no_password[] = ""; /* or OpenSSL would ask for one on the terminal */
    BIO *source = source_of(private_key);
    EVP_PKEY *parsed = source ? PEM_read_bio_PrivateKey(source, NULL, NULL, no_password) : NULL;
    BIO_free(source);
    return parsed;
}

reknit_status rk_certificate_check(const rk_buffer *certificate, const rk_buffer *private_key,
                                   rk_error *error) {
    X509 *parsed = rk_certificate_parse(certificate);
    EVP_PKEY *key = rk_private_key_parse(private_key);
    reknit_status status = REKNIT_OK;
    if (!parsed) {
        status = RK_FAIL(error, REKNIT_INVALID, "the certificate is not in PEM format");
    } else if (!key) {
        status = RK_FAIL(error, REKNIT_INVALID, "the private key is not in unencrypted PEM format");
    } else if (!X509_check_private_key(parsed, key)) {
        status = RK_FAIL(error, REKNIT_INVALID, "the private key is not the certificate's");
    }
    EVP_PKEY_free(key);
    X509_free(parsed);
    ERR_clear_error();
    return status;
}
