/* A library to preload. Below the directory $HUNG_DISK, the calls that $HUNG_CALLS names wait while
 * a test has that locked, as on an NFS server that does not answer. With $HUNG_FILE, they wait only
 * for files with that in their paths, and with $HUNG_THREAD only in the thread of that name. */
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

static bool is_meant(const char *variable, const char *text) {
    const char *wanted = getenv(variable);
    return !wanted || strstr(text, wanted);
}

static void wait_for_disk(const char *call, int fd) {
    const char *directory = getenv("HUNG_DISK");
    const char *calls = getenv("HUNG_CALLS");
    char link[32];
    char path[PATH_MAX];
    char thread[16] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    prctl(PR_GET_NAME, thread);
    if (directory && calls && strstr(calls, call) && realpath(link, path) &&
        strncmp(path, directory, strlen(directory)) == 0 && is_meant("HUNG_FILE", path) &&
        is_meant("HUNG_THREAD", thread)) {
        int lock = open(directory, O_RDONLY | O_CLOEXEC);
        if (lock >= 0) {
            flock(lock, LOCK_SH);
            close(lock);
        }
    }
}

EXPORTED int fsync(int fd) {
    wait_for_disk("fsync", fd);
    return (int)syscall(SYS_fsync, fd);
}

EXPORTED ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    wait_for_disk("pread", fd);
    return syscall(SYS_pread64, fd, buf, nbytes, offset);
}

EXPORTED int faccessat(int fd, const char *file, int type, int flag) {
    wait_for_disk("faccessat", fd);
    return (int)syscall(flag ? SYS_faccessat2 : SYS_faccessat, fd, file, type, flag);
}
