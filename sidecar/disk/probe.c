/* Proves at the start that checkpoint-dir can be used. The file for that is empty, so that a job
 * can still resume from a full disk. */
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

static reknit_status put_probe(int root, const char *name, rk_error *error) {
    if (faccessat(root, rk_disk_part_name((rk_disk_part){0}).text, F_OK, 0) == 0) {
        return RK_FAIL(
            error, REKNIT_FAILED,
            "it is the folder of one checkpoint. Give the directory that holds it or, to "
            "resume from just this one, an empty directory into which you have copied it");
    }
    errno = root < 0 ? errno : rk_disk_put_file(root, name, &(rk_buffer){0});
    return errno == 0 || errno == EEXIST ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot write in it");
}

reknit_status rk_disk_check(const char *directory, rk_error *error) {
    RK_TRY(rk_disk_prefix_error(make_directories(directory, error), directory, NULL, error));
    rk_disk_name probe = rk_disk_temporary_name();
    int root = rk_disk_open_directory(directory);
    reknit_status status = put_probe(root, probe.text, error);
    if (status == REKNIT_OK && unlinkat(root, probe.text, 0) != 0) {
        status = RK_FAIL_ERRNO(error, "cannot remove files from it");
    }
    rk_disk_close(root);
    /* In a bucket, a directory may go with its last file. */
    if (status == REKNIT_OK) {
        status = make_directories(directory, error);
    }
    return rk_disk_prefix_error(status, directory, NULL, error);
}
