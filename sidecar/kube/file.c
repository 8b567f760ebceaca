#include "kube/file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/text.h"

reknit_status rk_file_read_at(int directory, const char *path, size_t limit, rk_buffer *contents,
                              rk_error *error) {
    int file = openat(directory, path, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return RK_FAIL_ERRNO(error, "cannot open %s", path);
    }
    char piece[16384];
    size_t total = 0;
    ssize_t length = 0;
    while (total <= limit && (length = TEMP_FAILURE_RETRY(read(file, piece, sizeof piece))) > 0) {
        rk_put_bytes(contents, piece, (size_t)length);
        total += (size_t)length;
    }
    reknit_status status = length < 0 ? RK_FAIL_ERRNO(error, "cannot read %s", path) : REKNIT_OK;
    close(file);
    if (total > limit) {
        return RK_FAIL(error, REKNIT_INVALID, "%s is over %s", path, rk_text_bytes(limit).text);
    }
    return status;
}
