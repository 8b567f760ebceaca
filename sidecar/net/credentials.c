#include "net/credentials.h"

#include <fcntl.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "net/certificate.h"

enum {
    MAX_FILE_SIZE = 16 * 1024
};

static void wipe(rk_buffer *secret) {
    if (secret->data) {
        OPENSSL_cleanse(secret->data, secret->length);
    }
    rk_buffer_free(secret);
}

void rk_credentials_free(rk_credentials *credentials) {
    rk_buffer_free(&credentials->certificate);
    wipe(&credentials->private_key);
    OPENSSL_cleanse(credentials->link_key, sizeof credentials->link_key);
}

reknit_status rk_credentials_create(rk_credentials *credentials, rk_error *error) {
    *credentials = (rk_credentials){0};
    if (RAND_bytes(credentials->link_key, sizeof credentials->link_key) != 1) {
        rk_error_set_openssl(error, "make a link key");
        return REKNIT_SYSTEM;
    }
    return rk_certificate_create("reknit job", NULL, &credentials->certificate,
                                 &credentials->private_key, error);
}

static reknit_status join(char path[PATH_MAX], const char *directory, const char *name,
                          rk_error *error) {
    if (snprintf(path, PATH_MAX, "%s/%s", directory, name) >= PATH_MAX) {
        return RK_FAIL(error, REKNIT_INVALID, "the path of the credentials is too long");
    }
    return REKNIT_OK;
}

static reknit_status save_file(const char *directory, const char *name, const uint8_t *bytes,
                               size_t length, rk_error *error) {
    char path[PATH_MAX];
    RK_TRY(join(path, directory, name, error));
    const mode_t owner_only = S_IRUSR | S_IWUSR;
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, owner_only);
    if (fd < 0) {
        return RK_FAIL_ERRNO(error, "cannot create %s", path);
    }
    /* A file that was there already has kept its mode. */
    bool good = fchmod(fd, owner_only) == 0;
    for (size_t done = 0; good && done < length;) {
        ssize_t written = write(fd, bytes + done, length - done);
        good = written > 0;
        done += good ? (size_t)written : 0;
    }
    good = close(fd) == 0 && good;
    return good ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot write %s", path);
}

reknit_status rk_credentials_save(const rk_credentials *credentials, const char *directory,
                                  rk_error *error) {
    RK_TRY(save_file(directory, RK_CERTIFICATE_FILE, credentials->certificate.data,
                     credentials->certificate.length, error));
    RK_TRY(save_file(directory, RK_PRIVATE_KEY_FILE, credentials->private_key.data,
                     credentials->private_key.length, error));
    return save_file(directory, RK_LINK_KEY_FILE, credentials->link_key,
                     sizeof credentials->link_key, error);
}

static reknit_status load_file(const char *directory, const char *name, rk_buffer *contents,
                               rk_error *error) {
    char path[PATH_MAX];
    RK_TRY(join(path, directory, name, error));
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return RK_FAIL_ERRNO(error, "cannot open %s", path);
    }
    uint8_t bytes[MAX_FILE_SIZE + 1];
    size_t length = fread(bytes, 1, sizeof bytes, file);
    reknit_status status = REKNIT_OK;
    if (ferror(file)) {
        status = RK_FAIL_ERRNO(error, "cannot read %s", path);
    } else if (length > MAX_FILE_SIZE) {
        status = RK_FAIL(error, REKNIT_INVALID, "%s is over %d bytes long", path, MAX_FILE_SIZE);
    } else {
        rk_put_bytes(contents, bytes, length);
    }
    OPENSSL_cleanse(bytes, length);
    (void)fclose(file);
    return status;
}

static reknit_status load_link_key(uint8_t *link_key, const char *directory, rk_error *error) {
    rk_buffer contents = {0};
    RK_TRY(load_file(directory, RK_LINK_KEY_FILE, &contents, error));
    reknit_status status = REKNIT_OK;
    if (contents.length == RK_LINK_KEY_SIZE) {
        memcpy(link_key, contents.data, RK_LINK_KEY_SIZE);
    } else {
        status = RK_FAIL(error, REKNIT_INVALID, "%s/%s has %zu bytes, but a link key has %d",
                         directory, RK_LINK_KEY_FILE, contents.length, RK_LINK_KEY_SIZE);
    }
    wipe(&contents);
    return status;
}

static reknit_status load_all(rk_credentials *credentials, const char *directory, rk_error *error) {
    RK_TRY(load_file(directory, RK_CERTIFICATE_FILE, &credentials->certificate, error));
    RK_TRY(load_file(directory, RK_PRIVATE_KEY_FILE, &credentials->private_key, error));
    RK_TRY(load_link_key(credentials->link_key, directory, error));
    reknit_status status =
        rk_certificate_check(&credentials->certificate, &credentials->private_key, error);
    if (status != REKNIT_OK) {
        rk_error_prefix(error, "the credentials in %s", directory);
    }
    return status;
}

reknit_status rk_credentials_load(rk_credentials *credentials, const char *directory,
                                  rk_error *error) {
    *credentials = (rk_credentials){0};
    reknit_status status = load_all(credentials, directory, error);
    if (status != REKNIT_OK) {
        rk_credentials_free(credentials);
    }
    return status;
}
