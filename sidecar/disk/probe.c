/* Proves at the start that checkpoint-dir can be written, and that the pods share it. The files for
 * that are empty, so that a job can still resume from a full disk. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "disk/output.h"

static reknit_status make_directories(const char *directory, rk_error *error) {
    char *path = rk_duplicate(directory);
    /* With O_PATH, as the directories above may be closed to listing. */
    int parent = open(directory[0] == '/' ? "/" : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    reknit_status status = parent < 0 ? RK_FAIL_ERRNO(error, "cannot reach it") : REKNIT_OK;
    char *rest = NULL;
    for (const char *name = strtok_r(path, "/", &rest); name && status == REKNIT_OK;
         name = strtok_r(NULL, "/", &rest)) {
        int child = rk_disk_make_shared(parent, name, false) == 0
                        ? openat(parent, name, O_PATH | O_DIRECTORY | O_CLOEXEC)
                        : -1;
        if (child < 0) {
            status = RK_FAIL_ERRNO(error, "cannot make %.*s", (int)(name + strlen(name) - path),
                                   directory);
        }
        close(parent);
        parent = child;
    }
    rk_disk_close(parent);
    free(path);
    return status;
}

static reknit_status put_empty_file(int root, const char *name, rk_error *error) {
    errno = root < 0 ? errno : rk_disk_put_file(root, name, &(rk_buffer){0});
    return errno == 0 || errno == EEXIST ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot write in it");
}

reknit_status rk_disk_check(const char *directory, rk_error *error) {
    RK_TRY(rk_disk_prefix_error(make_directories(directory, error), directory, NULL, error));
    rk_disk_name probe = rk_disk_temporary_name();
    int root = rk_disk_open_directory(directory);
    reknit_status status = put_empty_file(root, probe.text, error);
    if (status == REKNIT_OK && unlinkat(root, probe.text, 0) != 0) {
        status = RK_FAIL_ERRNO(error, "cannot remove files from it");
    }
    rk_disk_close(root);
    return rk_disk_prefix_error(status, directory, NULL, error);
}

/* With the probes of pods that were killed. */
static void remove_other_owners(int root, uint64_t own) {
    rk_disk_listing listing = rk_disk_list_quietly(root);
    for (size_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        uint64_t job;
        if ((rk_disk_parse_owner_name(name, &job) && job != own) ||
            (rk_disk_is_temporary(name) && !rk_disk_is_fresh(root, name))) {
            unlinkat(root, name, 0);
        }
    }
    rk_disk_listing_free(&listing);
}

reknit_status rk_disk_write_owner(const rk_disk *disk, rk_error *error) {
    const char *directory = disk->directory;
    rk_disk_name name = rk_disk_owner_name(disk->job);
    int root = rk_disk_open_directory(directory);
    /* First, so that a pod that stalls in its write does not then remove a newer one. */
    if (root >= 0) {
        remove_other_owners(root, disk->job);
    }
    reknit_status status = put_empty_file(root, name.text, error);
    rk_disk_close(root);
    return rk_disk_prefix_error(status, directory, NULL, error);
}

reknit_status rk_disk_find_owner(const rk_disk *disk, rk_error *error) {
    const char *directory = disk->directory;
    rk_disk_name name = rk_disk_owner_name(disk->job);
    int root = rk_disk_open_directory(directory);
    reknit_status status = REKNIT_OK;
    if (root < 0 || faccessat(root, name.text, F_OK, 0) != 0) {
        status = errno == ENOENT ? RK_FAIL(error, REKNIT_FAILED,
                                           "this pod does not see %s, which another wrote there; "
                                           "it must be on a volume that all pods share",
                                           name.text)
                                 : RK_FAIL_ERRNO(error, "cannot look in it");
    }
    rk_disk_close(root);
    return rk_disk_prefix_error(status, directory, NULL, error);
}
