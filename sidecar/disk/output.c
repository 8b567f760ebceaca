#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "disk/stream.h"

enum {
    /* Small enough to be in the processor's cache still when it is hashed. */
    CHUNK = 256 << 10,
    /* The disk writes one window while we fill the next, so two are in memory. */
    WINDOW = 8 << 20
};

static void check(rk_disk_output *output, bool succeeded) {
    if (!succeeded && !output->failure) {
        output->failure = errno;
    }
}

void rk_disk_output_start(rk_disk_output *output, int folder, size_t head_length) {
    *output = (rk_disk_output){.folder = folder,
                               .temporary = rk_disk_temporary_name(),
                               .offset = head_length,
                               .hash = XXH3_createState()};
    RK_ASSERT(output->hash);
    XXH3_64bits_reset(output->hash);
    output->file =
        openat(folder, output->temporary.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    check(output, output->file >= 0);
    /* The folder says who may read, and the umask does not. Some volumes have no modes. */
    struct stat parent;
    if (output->file >= 0 && fstat(folder, &parent) == 0) {
        fchmod(output->file, (parent.st_mode & 0044) | 0600);
    }
}

static void write_at(rk_disk_output *output, const uint8_t *bytes, size_t length, uint64_t at) {
    size_t done = 0;
    while (done < length && !output->failure) {
        ssize_t count = pwrite(output->file, bytes + done, length - done, (off_t)(at + done));
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            output->failure = EIO;
        } else {
            check(output, errno == EINTR);
        }
    }
}

/* An error that this reports is one that fsync no longer would. */
static void flush_range(rk_disk_output *output, uint64_t from, uint64_t to, unsigned flags) {
    check(output, sync_file_range(output->file, (off_t)from, (off_t)(to - from), flags) == 0 ||
                      errno == ENOSYS || errno == EINVAL || errno == ENOTSUP || errno == EPERM);
}

static void turn_window(rk_disk_output *output) {
    uint64_t end = output->offset / WINDOW * WINDOW;
    if (end == output->flushed || output->failure) {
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

static void append(rk_disk_output *output, const uint8_t *bytes, uint64_t length) {
    for (uint64_t done = 0; done < length && !output->failure; done += CHUNK) {
        size_t count = RK_MIN(length - done, CHUNK);
        write_at(output, bytes + done, count, output->offset);
        XXH3_64bits_update(output->hash, bytes + done, count);
        output->offset += count;
        turn_window(output);
    }
}

static void append_pending(rk_disk_output *output) {
    append(output, output->pending.data, output->pending.length);
    rk_buffer_clear(&output->pending);
}

void rk_disk_output_put(rk_disk_output *output, const void *bytes, uint64_t length) {
    if (output->pending.length + length > CHUNK) {
        append_pending(output);
    }
    if (length > CHUNK) {
        append(output, bytes, length);
    } else {
        rk_put_bytes(&output->pending, bytes, length);
    }
}

uint64_t rk_disk_output_end_payload(rk_disk_output *output) {
    append_pending(output);
    return XXH3_64bits_digest(output->hash);
}

/* NFS has links but no renameat2, and mounts of object stores have neither. */
static bool rename_unless_taken(int folder, const char *from, const char *to) {
    if (renameat2(folder, from, folder, to, RENAME_NOREPLACE) == 0) {
        return true;
    }
    if (errno != EEXIST && linkat(folder, from, folder, to, 0) == 0) {
        return true;
    }
    struct stat found;
    if (errno == EEXIST || fstatat(folder, to, &found, AT_SYMLINK_NOFOLLOW) == 0) {
        errno = EEXIST;
        return false;
    }
    return renameat(folder, from, folder, to) == 0;
}

int rk_disk_output_finish(rk_disk_output *output, const rk_buffer *head, const char *name) {
    if (output->file >= 0) {
        write_at(output, head->data, head->length, 0);
        check(output, output->failure || fsync(output->file) == 0);
        posix_fadvise(output->file, 0, 0, POSIX_FADV_DONTNEED);
        check(output, close(output->file) == 0);
        check(output,
              output->failure || rename_unless_taken(output->folder, output->temporary.text, name));
        unlinkat(output->folder, output->temporary.text, 0);
    }
    /* Whoever took the name first may have died before making it durable. */
    if ((!output->failure || output->failure == EEXIST) &&
        rk_disk_sync_directory(output->folder) != 0) {
        output->failure = errno;
    }
    rk_buffer_free(&output->pending);
    XXH3_freeState(output->hash);
    return output->failure;
}

int rk_disk_put_file(int folder, const char *name, const rk_buffer *contents) {
    rk_disk_output output;
    rk_disk_output_start(&output, folder, contents->length);
    return rk_disk_output_finish(&output, contents, name);
}
