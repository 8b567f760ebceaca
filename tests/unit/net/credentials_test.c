#include <fcntl.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "net/certificate.h"
#include "support.h"

static const char *const files[] = {RK_CERTIFICATE_FILE, RK_PRIVATE_KEY_FILE, RK_LINK_KEY_FILE};
static char directory[] = "/tmp/reknit-credentials-XXXXXX";
static int directory_fd;
static rk_credentials saved;

static void set_up(void) {
    cr_assert_not_null(mkdtemp(directory));
    directory_fd = open(directory, O_DIRECTORY | O_CLOEXEC);
    ASSERT_OK(rk_credentials_create(&saved, &error));
    ASSERT_OK(rk_credentials_save(&saved, directory, &error));
}

static void tear_down(void) {
    for (size_t i = 0; i < RK_COUNT(files); i++) {
        unlinkat(directory_fd, files[i], 0);
    }
    close(directory_fd);
    rmdir(directory);
    rk_credentials_free(&saved);
}

TestSuite(credentials, .init = set_up, .fini = tear_down, .timeout = 60);

static void assert_load_fails(const char *cause) {
    rk_credentials loaded;
    rk_error error;
    cr_assert_neq(rk_credentials_load(&loaded, directory, &error), REKNIT_OK);
    ASSERT_CONTAINS(error.text, cause);
    ASSERT_CONTAINS(error.text, directory);
}

static void assert_refused(const char *file, const void *bytes, size_t length, const char *cause) {
    ASSERT_OK(rk_credentials_save(&saved, directory, &error));
    int fd = openat(directory_fd, file, O_WRONLY | O_TRUNC | O_CLOEXEC);
    cr_assert_eq(write(fd, bytes, length), (ssize_t)length);
    close(fd);
    assert_load_fails(cause);
}

Test(credentials, load_as_they_were_saved) {
    rk_credentials loaded;
    ASSERT_OK(rk_credentials_load(&loaded, directory, &error));
    cr_assert_str_eq(rk_buffer_text(&loaded.certificate), rk_buffer_text(&saved.certificate));
    cr_assert_str_eq(rk_buffer_text(&loaded.private_key), rk_buffer_text(&saved.private_key));
    cr_assert_eq(memcmp(loaded.link_key, saved.link_key, RK_LINK_KEY_SIZE), 0);
    rk_credentials_free(&loaded);
}

Test(credentials, are_readable_only_by_their_owner) {
    cr_assert_eq(fchmodat(directory_fd, RK_PRIVATE_KEY_FILE, 0644, 0), 0);
    ASSERT_OK(rk_credentials_save(&saved, directory, &error));
    for (size_t i = 0; i < RK_COUNT(files); i++) {
        struct stat about;
        cr_assert_eq(fstatat(directory_fd, files[i], &about, 0), 0);
        cr_assert_eq(about.st_mode & ALLPERMS, 0600);
    }
}

Test(credentials, are_refused_when_damaged_mixed_or_missing) {
    rk_credentials other;
    ASSERT_OK(rk_credentials_create(&other, &error));
    cr_assert_neq(memcmp(other.link_key, saved.link_key, RK_LINK_KEY_SIZE), 0);
    assert_refused(RK_PRIVATE_KEY_FILE, other.private_key.data, other.private_key.length,
                   "not the certificate's");
    rk_credentials_free(&other);
    static const char huge[20000];
    assert_refused(RK_CERTIFICATE_FILE, huge, sizeof huge, "bytes long");
    assert_refused(RK_CERTIFICATE_FILE, "", 0, "the certificate is not in PEM");
    assert_refused(RK_PRIVATE_KEY_FILE, "junk", 4, "the private key is not in");
    assert_refused(RK_LINK_KEY_FILE, "short", 5, "has 5 bytes");
    cr_assert_eq(unlinkat(directory_fd, RK_LINK_KEY_FILE, 0), 0);
    assert_load_fails("No such file");
}

Test(certificate, has_its_names_and_outlasts_skewed_clocks) {
    rk_buffer pem = {0};
    rk_buffer key = {0};
    ASSERT_OK(rk_certificate_create("test", "DNS:a.example,IP:127.0.0.1", &pem, &key, &error));
    X509 *certificate = rk_certificate_parse(&pem);
    cr_assert_eq(X509_check_host(certificate, "a.example", 0, 0, NULL), 1);
    cr_assert_eq(X509_check_ip_asc(certificate, LOOPBACK, 0), 1);
    const time_t hour = 3600;
    time_t early = time(NULL) - 23 * hour;
    time_t late = time(NULL) + hour * 24 * 3653;
    cr_assert_lt(X509_cmp_time(X509_get0_notBefore(certificate), &early), 0);
    cr_assert_gt(X509_cmp_time(X509_get0_notAfter(certificate), &late), 0);
    X509_free(certificate);
    rk_buffer_free(&pem);
    rk_buffer_free(&key);
}
