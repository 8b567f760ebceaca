#include "disk/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"

enum {
    FRESH_SECONDS = 60,
    SHARING_WAITS = 50,
    SHARING_WAIT_US = 20000
};

rk_disk_name rk_disk_folder_name(const rk_saved_id *id) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text,
                   "checkpoint-g%" PRIu64 "-p%" PRIu64 "-e%" PRIu64 "-s%" PRIu64, id->generation,
                   id->position, id->epoch, id->step);
    return name;
}

rk_disk_name rk_disk_part_name(uint32_t slot) {
    if (slot == RK_DISK_COMMON) {
        return (rk_disk_name){"common.rk"};
    }
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text, "slot-%" PRIu32 ".rk", slot);
    return name;
}

static rk_disk_name hidden_name(uint64_t number, const char *ending) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text, ".reknit-%016" PRIx64 ".%s", number, ending);
    return name;
}

rk_disk_name rk_disk_mark_name(uint64_t mark) {
    return hidden_name(mark, "mark");
}

rk_disk_name rk_disk_temporary_name(void) {
    uint64_t number = 0;
    while (getrandom(&number, sizeof number, 0) != sizeof number) {
        RK_ASSERT(errno == EINTR);
    }
    return hidden_name(number, "tmp");
}

/* Lax: callers spell the name again from its numbers, and compare. */
static uint64_t number_after(const char *name, const char *label, int base) {
    const char *found = strstr(name, label);
    return found ? strtoull(found + strlen(label), NULL, base) : 0;
}

bool rk_disk_parse_part_name(const char *name, uint32_t *slot) {
    *slot = name[0] == 's' ? (uint32_t)number_after(name, "slot-", 10) : RK_DISK_COMMON;
    return strcmp(name, rk_disk_part_name(*slot).text) == 0;
}

bool rk_disk_is_mark(const char *name) {
    return strcmp(name, hidden_name(number_after(name, "-", 16), "mark").text) == 0;
}

bool rk_disk_is_temporary(const char *name) {
    return strcmp(name, hidden_name(number_after(name, "-", 16), "tmp").text) == 0;
}

static bool parse_folder_name(const char *name, rk_saved_id *id) {
    *id = (rk_saved_id){.generation = number_after(name, "-g", 10),
                        .position = number_after(name, "-p", 10),
                        .epoch = number_after(name, "-e", 10),
                        .step = number_after(name, "-s", 10)};
    return strcmp(name, rk_disk_folder_name(id).text) == 0;
}

int rk_disk_compare(const rk_saved_id *a, const rk_saved_id *b) {
    const uint64_t pairs[][2] = {{a->generation, b->generation},
                                 {a->position, b->position},
                                 {a->epoch, b->epoch},
                                 {a->step, b->step}};
    for (size_t i = 0; i < RK_COUNT(pairs); i++) {
        if (pairs[i][0] != pairs[i][1]) {
            return pairs[i][0] < pairs[i][1] ? -1 : 1;
        }
    }
    return 0;
}

int rk_disk_open_directory(const char *directory) {
    return open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* A pod with another user id may have made it just now, and be about to share it. */
static void await_sharing(int parent, const char *name) {
    for (int waits = 0; waits < SHARING_WAITS; waits++) {
        if (faccessat(parent, name, W_OK, 0) == 0 || faccessat(parent, ".", W_OK, 0) != 0 ||
            !rk_disk_is_fresh(parent, name)) {
            return;
        }
        usleep(SHARING_WAIT_US);
    }
}

int rk_disk_open_folder(int root, const rk_saved_id *id) {
    rk_disk_name name = rk_disk_folder_name(id);
    int folder = openat(root, name.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0 || errno != EACCES) {
        return folder;
    }
    await_sharing(root, name.text);
    return openat(root, name.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* It may fail unnoticed, as some volumes have no owners or modes. */
static void share(int made, const struct stat *parent) {
    struct stat own;
    if (fstat(made, &own) != 0) {
        return;
    }
    mode_t mode = own.st_mode & 07777;
    if ((parent->st_mode & S_IWGRP) &&
        (own.st_gid == parent->st_gid || fchown(made, (uid_t)-1, parent->st_gid) == 0)) {
        mode |= S_ISGID | S_IRWXG;
    }
    if (parent->st_mode & S_IWOTH) {
        mode |= S_IRWXG | S_IRWXO;
    }
    fchmod(made, mode);
}

int rk_disk_make_shared(int parent, const char *name, bool even_if_sticky) {
    if (mkdirat(parent, name, 0777) != 0) {
        if (errno != EEXIST) {
            return -1;
        }
        await_sharing(parent, name);
        return 0;
    }
    struct stat above;
    int made = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (made >= 0 && fstat(parent, &above) == 0 && (even_if_sticky || !(above.st_mode & S_ISVTX))) {
        share(made, &above);
    }
    rk_disk_close(made);
    return 0;
}

int rk_disk_open_real_folder(int root, const rk_saved_id *id) {
    return openat(root, rk_disk_folder_name(id).text,
                  O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

int rk_disk_make_folder(int root, const rk_saved_id *id) {
    /* Every writer syncs, as the maker may have died first. */
    if (rk_disk_make_shared(root, rk_disk_folder_name(id).text, true) != 0 ||
        rk_disk_sync_directory(root) != 0) {
        return -1;
    }
    return rk_disk_open_real_folder(root, id);
}

DIR *rk_disk_entries(int directory) {
    int own = openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (own < 0) {
        return NULL;
    }
    DIR *entries = fdopendir(own);
    if (!entries) {
        close(own);
    }
    return entries;
}

static int newest_first(const void *a, const void *b) {
    return rk_disk_compare(b, a);
}

reknit_status rk_disk_list_folders(int root, rk_disk_list *list, rk_error *error) {
    *list = (rk_disk_list){0};
    DIR *entries = rk_disk_entries(root);
    if (!entries) {
        return RK_FAIL_ERRNO(error, "cannot list it");
    }
    size_t capacity = 0;
    const struct dirent *entry;
    for (errno = 0; (entry = readdir(entries)); errno = 0) {
        rk_saved_id id;
        if (parse_folder_name(entry->d_name, &id)) {
            list->ids = rk_grow(list->ids, &capacity, list->count + 1, sizeof id);
            list->ids[list->count++] = id;
        }
    }
    reknit_status status = errno == 0 ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot list it");
    closedir(entries);
    if (status != REKNIT_OK) {
        free(list->ids);
        *list = (rk_disk_list){0};
    } else if (list->ids) {
        qsort(list->ids, list->count, sizeof *list->ids, newest_first);
    }
    return status;
}

bool rk_disk_is_committed(int folder) {
    struct stat found;
    if (fstatat(folder, RK_DISK_MANIFEST, &found, AT_SYMLINK_NOFOLLOW) != 0) {
        return errno != ENOENT && errno != ESTALE;
    }
    return !S_ISDIR(found.st_mode);
}

bool rk_disk_is_fresh(int directory, const char *name) {
    struct stat found;
    return fstatat(directory, name, &found, AT_SYMLINK_NOFOLLOW) == 0 &&
           found.st_mtime > time(NULL) - FRESH_SECONDS;
}

int rk_disk_sync_directory(int directory) {
    return fsync(directory) == 0 || errno == EINVAL || errno == ENOTSUP ? 0 : -1;
}

bool rk_disk_means_no_room(int failure) {
    return failure == ENOSPC || failure == EDQUOT;
}

void rk_disk_close(int descriptor) {
    if (descriptor >= 0) {
        close(descriptor);
    }
}

reknit_status rk_disk_prefix_error(reknit_status status, const char *directory,
                                   const rk_saved_id *id, rk_error *error) {
    if (status != REKNIT_OK && id) {
        rk_error_prefix(error, "%s/%s", directory, rk_disk_folder_name(id).text);
    } else if (status != REKNIT_OK) {
        rk_error_prefix(error, "checkpoint-dir %s", directory);
    }
    return status;
}
