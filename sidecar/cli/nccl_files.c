#include "cli/nccl_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "cli/process.h"

#define FOLDER "/dev/shm/"

enum {
    UNWATCHED_MS = 1000
};

static bool is_nccls(const char *name) {
    return strncmp(name, "nccl-", strlen("nccl-")) == 0 && strlen(name) == strlen("nccl-XXXXXX");
}

/* A name may be used again, so a claim holds this too. */
static rk_short_text identity_of(const struct stat *file) {
    rk_short_text identity;
    snprintf(identity.text, sizeof identity.text, "%jx-%jx", (uintmax_t)file->st_dev,
             (uintmax_t)file->st_ino);
    return identity;
}

/* Or 0. */
static pid_t parent_of(pid_t pid) {
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/stat", (int)pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return 0;
    }
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[RK_MAX(length, 0)] = '\0';
    const char *name_end = strrchr(text, ')');
    return name_end ? (pid_t)strtol(name_end + strlen(") S "), NULL, 10) : 0;
}

static bool is_descendant(pid_t pid) {
    do {
        pid = parent_of(pid);
    } while (pid > 0 && pid != getpid());
    return pid > 0;
}

static void claim_files_of(pid_t pid) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    DIR *descriptors = opendir(path);
    if (!descriptors) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        char target[sizeof FOLDER + NAME_MAX] = "";
        const char *name = target + strlen(FOLDER);
        struct stat file;
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
            strncmp(target, FOLDER, strlen(FOLDER)) == 0 && is_nccls(name) &&
            stat(target, &file) == 0) {
            snprintf(path, sizeof path, "%s/%s", rk_sidecar_directory(), name);
            (void)!symlink(identity_of(&file).text, path); /* it may be there already */
        }
    }
    closedir(descriptors);
}

/* A file is made a moment before its descriptor can be seen, but it is extended after that. */
int rk_nccl_files_watch(void) {
    int watch = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (watch >= 0 &&
        inotify_add_watch(watch, FOLDER, IN_CREATE | IN_MODIFY | IN_CLOSE_WRITE) < 0) {
        close(watch);
        return -1;
    }
    return watch;
}

static bool has_news(int watch) {
    alignas(struct inotify_event) char events[4096];
    bool news = false;
    for (ssize_t length; (length = read(watch, events, sizeof events)) > 0;) {
        for (const char *next = events; next < events + length;) {
            const struct inotify_event *event = (const void *)next;
            news |= event->len == 0 || is_nccls(event->name); /* an overflow has no name */
            next = event->name + event->len;
        }
    }
    return news;
}

/* A node's users often run out of inotify instances. */
int64_t rk_nccl_files_claim(int watch) {
    DIR *processes = watch < 0 || has_news(watch) ? opendir("/proc") : NULL;
    if (processes) {
        for (const struct dirent *entry; (entry = readdir(processes));) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid > 0 && is_descendant(pid)) {
                claim_files_of(pid);
            }
        }
        closedir(processes);
        rk_nccl_files_remove_abandoned(rk_sidecar_directory());
    }
    return watch < 0 ? rk_now_ms() + UNWATCHED_MS : INT64_MAX;
}

/* The kernel grants a write lease only if nobody else has the file open or mapped, in whichever
 * container. Whoever opens it meanwhile would send this process a SIGIO, which is fatal. */
static bool is_abandoned(int fd) {
    return fcntl(fd, F_SETSIG, SIGURG) == 0 && fcntl(fd, F_SETLEASE, F_WRLCK) == 0;
}

/* Returns false if the claimed file is still there. */
static bool remove_if_abandoned(const char *name, const char *identity) {
    char path[sizeof FOLDER + NAME_MAX];
    snprintf(path, sizeof path, FOLDER "%s", name);
    int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) {
        return access(path, F_OK) != 0;
    }
    struct stat file;
    bool is_claimed = fstat(fd, &file) == 0 && strcmp(identity_of(&file).text, identity) == 0;
    bool gone = !is_claimed || (is_abandoned(fd) && unlink(path) == 0);
    close(fd);
    return gone;
}

void rk_nccl_files_remove_abandoned(const char *worker_directory) {
    DIR *claims = opendir(worker_directory);
    if (!claims) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(claims));) {
        rk_short_text identity = {""};
        if (is_nccls(entry->d_name) &&
            readlinkat(dirfd(claims), entry->d_name, identity.text, sizeof identity.text - 1) > 0 &&
            remove_if_abandoned(entry->d_name, identity.text)) {
            unlinkat(dirfd(claims), entry->d_name, 0);
        }
    }
    closedir(claims);
}
