/* A library to preload. An fsync below the directory $HUNG_DISK waits while a test has that locked,
 * as on an NFS server that does not answer. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) int fsync(int fd) {
    const char *directory = getenv("HUNG_DISK");
    char link[32];
    char path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (directory && realpath(link, path) && strncmp(path, directory, strlen(directory)) == 0) {
        int lock = open(directory, O_RDONLY | O_CLOEXEC);
        if (lock >= 0) {
            flock(lock, LOCK_SH);
            close(lock);
        }
    }
    return (int)syscall(SYS_fsync, fd);
}
