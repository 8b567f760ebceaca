#include "client/must_match.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/text.h"
#include "client/gpu/nccl_environment.h"

static const reknit_pair own_version = {"reknit", REKNIT_VERSION};

static reknit_status too_long(rk_error *error) {
    return RK_FAIL(error, REKNIT_INVALID,
                   "must_match takes more than %d bytes: pass a hash in place of a long value",
                   RK_ENVIRONMENT_SIZE - 1);
}

static reknit_status check_pairs(const reknit_pair *pairs, size_t count, rk_error *error) {
    if (count > RK_ENVIRONMENT_SIZE) {
        return too_long(error);
    }
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        if (!pairs || !pairs[i].key || !pairs[i].value) {
            return RK_FAIL(error, REKNIT_INVALID, "must_match has a NULL in pair %zu", i);
        }
        if (!pairs[i].key[0] || strchr(pairs[i].key, '=')) {
            return RK_FAIL(error, REKNIT_INVALID,
                           "the must_match key \"%.100s\" is empty or has a '='", pairs[i].key);
        }
        if (strcmp(pairs[i].key, own_version.key) == 0) {
            return RK_FAIL(error, REKNIT_INVALID, "the must_match key \"%s\" is reserved",
                           own_version.key);
        }
        length += strnlen(pairs[i].key, RK_ENVIRONMENT_SIZE);
        length += strnlen(pairs[i].value, RK_ENVIRONMENT_SIZE);
    }
    if (length >= RK_ENVIRONMENT_SIZE) {
        return too_long(error);
    }
    return REKNIT_OK;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const reknit_pair *)a)->key, ((const reknit_pair *)b)->key);
}

static void put_escaped(rk_buffer *lines, const char *text, char terminator) {
    for (; *text; text++) {
        if (*text == '\n' || *text == '\\') {
            rk_put_u8(lines, '\\');
        }
        rk_put_bytes(lines, *text == '\n' ? "n" : text, 1);
    }
    rk_put_bytes(lines, &terminator, 1);
}

static reknit_status put_lines(rk_buffer *lines, const reknit_pair *sorted, size_t count,
                               rk_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && compare_keys(&sorted[i - 1], &sorted[i]) == 0) {
            return RK_FAIL(error, REKNIT_INVALID, "must_match has the key \"%.100s\" twice",
                           sorted[i].key);
        }
        put_escaped(lines, sorted[i].key, '=');
        put_escaped(lines, sorted[i].value, '\n');
    }
    return REKNIT_OK;
}

reknit_status rk_must_match_write(const reknit_pair *pairs, size_t count,
                                  char text[RK_ENVIRONMENT_SIZE], rk_error *error) {
    RK_TRY(check_pairs(pairs, count, error));
    reknit_pair *sorted = rk_allocate(count + 3, sizeof *sorted);
    for (size_t i = 0; i < count; i++) {
        sorted[i] = pairs[i];
    }
    sorted[count++] = own_version;
    rk_nccl_fingerprint nccl = rk_nccl_take_fingerprint();
    if (nccl.version.text[0]) {
        sorted[count++] = (reknit_pair){"reknit.dev/nccl-version", nccl.version.text};
    }
    if (nccl.settings[0]) {
        sorted[count++] = (reknit_pair){"reknit.dev/nccl-settings", nccl.settings};
    }
    qsort(sorted, count, sizeof *sorted, compare_keys);
    rk_buffer lines = {0};
    reknit_status status = put_lines(&lines, sorted, count, error);
    if (status == REKNIT_OK && !rk_text_copy(text, RK_ENVIRONMENT_SIZE, rk_buffer_text(&lines))) {
        status = too_long(error);
    }
    rk_buffer_free(&lines);
    free(sorted);
    return status;
}
