#include "disk/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"

/* The disk writes one window while we fill the next, so two are in memory. */
enum {
    WINDOW = 8 << 20
};

static bool is_sound(const rk_disk_output *output) {
    return output->status == REKNIT_OK;
}

static void check(rk_disk_output *output, bool succeeded) {
    if (!succeeded && is_sound(output)) {
        output->failure = errno;
        output->status = RK_FAIL_ERRNO(&output->error, "cannot write %s", output->name.text);
    }
}

/* An error that this reports is one that fsync no longer would. */
static void flush_range(rk_disk_output *output, uint64_t from, uint64_t to, unsigned flags) {
    check(output, sync_file_range(output->file, (off_t)from, (off_t)(to - from), flags) == 0 ||
                      errno == ENOSYS || errno == EINVAL || errno == ENOTSUP || errno == EPERM);
}

static void turn_window(rk_disk_output *output) {
    uint64_t end = output->offset / WINDOW * WINDOW;
    if (end == output->flushed || !is_sound(output)) {
        return;
    }
    flush_range(output, output->flushed, end, SYNC_FILE_RANGE_WRITE);
    if (output->flushed > output->dropped) {
        flush_range(output, output->dropped, output->flushed,
                    SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                        SYNC_FILE_RANGE_WAIT_AFTER);
        posix_fadvise(output->file, (off_t)output->dropped,
                      (off_t)(output->flushed - output->dropped), POSIX_FADV_DONTNEED);
    }
    output->dropped = output->flushed;
    output->flushed = end;
}

static void append(rk_disk_output *output, const uint8_t *bytes, size_t length) {
    for (size_t done = 0; done < length && is_sound(output);) {
        errno = EIO;
        ssize_t count = write(output->file, bytes + done, length - done);
        check(output, count > 0 || errno == EINTR);
        done += (size_t)RK_MAX(count, 0);
    }
    output->offset += length;
    turn_window(output);
}

void rk_disk_output_start(rk_disk_output *output, int folder, const char *name,
                          const rk_buffer *head) {
    *output = (rk_disk_output){.folder = folder};
    rk_text_copy(output->name.text, sizeof output->name.text, name);
    output->file = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    check(output, output->file >= 0);
    /* The folder says who may read, and the umask does not. Some volumes have no modes. */
    struct stat parent;
    if (output->file >= 0 && fstat(folder, &parent) == 0) {
        fchmod(output->file, (parent.st_mode & 0044) | 0600);
    }
    append(output, head->data, head->length);
}

void rk_disk_output_start_blocks(rk_disk_output *output, uint64_t seed, rk_write_guard *guard) {
    output->seed = seed;
    output->guard = guard;
    output->block = rk_allocate(RK_DISK_BLOCK + sizeof(uint64_t), 1);
}

static void append_block(rk_disk_output *output) {
    uint64_t checksum =
        rk_disk_block_checksum(output->block, output->filled, output->seed, output->block_number++);
    memcpy(output->block + output->filled, &checksum, sizeof checksum);
    append(output, output->block, output->filled + sizeof checksum);
    output->filled = 0;
}

/* A full block waits until more comes, so that the last read from a source waits for no write. */
static size_t find_room(rk_disk_output *output, uint64_t wanted) {
    if (output->filled == RK_DISK_BLOCK) {
        append_block(output);
    }
    return is_sound(output) ? RK_MIN(wanted, RK_DISK_BLOCK - output->filled) : 0;
}

void rk_disk_output_put(rk_disk_output *output, const void *bytes, uint64_t length) {
    size_t count;
    for (uint64_t done = 0; done < length && (count = find_room(output, length - done)) > 0;
         done += count) {
        output->status = rk_write_guard_copy(output->guard, output->block + output->filled,
                                             (const uint8_t *)bytes + done, count, &output->error);
        output->filled += count;
    }
}

void rk_disk_output_put_image(rk_disk_output *output, uint64_t offset, uint64_t length) {
    size_t count;
    for (uint64_t done = 0; done < length && (count = find_room(output, length - done)) > 0;
         done += count) {
        output->status = rk_write_guard_read(output->guard, offset + done, count,
                                             output->block + output->filled, &output->error);
        output->filled += count;
    }
}

reknit_status rk_disk_output_finish(rk_disk_output *output, rk_error *error) {
    if (output->filled > 0) {
        append_block(output);
    }
    free(output->block);
    if (output->file >= 0) {
        check(output, !is_sound(output) || fsync(output->file) == 0);
        posix_fadvise(output->file, 0, 0, POSIX_FADV_DONTNEED);
        check(output, close(output->file) == 0);
        check(output, !is_sound(output) || rk_disk_sync_directory(output->folder) == 0);
        if (!is_sound(output)) {
            unlinkat(output->folder, output->name.text, 0);
        }
    }
    if (!is_sound(output)) {
        *error = output->error;
    }
    return output->status;
}

int rk_disk_put_file(int folder, const char *name, const rk_buffer *contents) {
    rk_disk_output output;
    rk_error ignored;
    rk_disk_output_start(&output, folder, name, contents);
    return rk_disk_output_finish(&output, &ignored) == REKNIT_OK ? 0 : output.failure;
}
