#include "disk/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"

enum {
    FRESH_SECONDS = 60,
    SHARING_WAITS = 50,
    SHARING_WAIT_US = 20000
};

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

int rk_disk_open_folder(int root, rk_disk_name name) {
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

int rk_disk_open_real_folder(int root, rk_disk_name name) {
    return openat(root, name.text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

int rk_disk_make_folder(int root, rk_disk_name name) {
    return rk_disk_make_shared(root, name.text, true) == 0 ? rk_disk_open_real_folder(root, name)
                                                           : -1;
}

reknit_status rk_disk_list(int directory, rk_disk_listing *listing, rk_error *error) {
    *listing = (rk_disk_listing){0};
    int own = openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *entries = own < 0 ? NULL : fdopendir(own);
    if (!entries) {
        rk_error_set_errno(error, "cannot list it");
        rk_disk_close(own);
        return REKNIT_SYSTEM;
    }
    size_t capacity = 0;
    const struct dirent *entry;
    for (errno = 0; (entry = readdir(entries)); errno = 0) {
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) {
            listing->names = (char **)rk_grow((void *)listing->names, &capacity, listing->count + 1,
                                              sizeof *listing->names);
            listing->names[listing->count++] = rk_duplicate(entry->d_name);
        }
    }
    reknit_status status = errno == 0 ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot list it");
    closedir(entries);
    if (status != REKNIT_OK) {
        rk_disk_listing_free(listing);
    }
    return status;
}

rk_disk_listing rk_disk_list_quietly(int directory) {
    rk_disk_listing listing;
    rk_error ignored;
    return rk_disk_list(directory, &listing, &ignored) == REKNIT_OK ? listing
                                                                    : (rk_disk_listing){0};
}

void rk_disk_listing_free(rk_disk_listing *listing) {
    for (size_t i = 0; i < listing->count; i++) {
        free(listing->names[i]);
    }
    free((void *)listing->names);
    *listing = (rk_disk_listing){0};
}

static int newest_first(const void *a, const void *b) {
    return rk_disk_compare(b, a);
}

reknit_status rk_disk_list_checkpoints(int root, rk_checkpoint_list *list, rk_error *error) {
    *list = (rk_checkpoint_list){0};
    rk_disk_listing listing;
    RK_TRY(rk_disk_list(root, &listing, error));
    list->ids = rk_allocate(listing.count + 1, sizeof *list->ids);
    for (size_t i = 0; i < listing.count; i++) {
        list->count += rk_disk_parse_folder_name(listing.names[i], &list->ids[list->count]);
    }
    rk_disk_listing_free(&listing);
    qsort(list->ids, list->count, sizeof *list->ids, newest_first);
    return REKNIT_OK;
}

/* In format 1, a directory of the manifest's name stood for a checkpoint that was being removed. */
bool rk_disk_is_committed(int folder) {
    struct stat found;
    if (fstatat(folder, RK_DISK_MANIFEST, &found, AT_SYMLINK_NOFOLLOW) != 0) {
        return errno != ENOENT && errno != ESTALE;
    }
    return !S_ISDIR(found.st_mode) && found.st_size > 0;
}

uint32_t rk_disk_frozen_shares(int frozen_folder) {
    uint32_t done[RK_MAX_WORKERS + 1] = {0}; /* by the number of shares */
    rk_disk_listing listing = rk_disk_list_quietly(frozen_folder);
    for (size_t i = 0; i < listing.count; i++) {
        rk_disk_part part;
        if (rk_disk_parse_done_name(listing.names[i], &part) && part.kind == RK_PART_FROZEN) {
            done[part.shares]++;
        }
    }
    rk_disk_listing_free(&listing);
    for (uint32_t shares = 1; shares <= RK_MAX_WORKERS; shares++) {
        if (done[shares] == shares) {
            return shares;
        }
    }
    return 0;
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
