#include "cli/install.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXEC_NAME "reknit-exec"
#define LIBRARY_NAME "libreknit.so"

reknit_status rk_path_join(char path[PATH_MAX], const char *directory, const char *name,
                           rk_error *error) {
    if (snprintf(path, PATH_MAX, "%s/%s", directory, name) >= PATH_MAX) {
        return RK_FAIL(error, REKNIT_INVALID, "the path is too long: %s", directory);
    }
    return REKNIT_OK;
}

static reknit_status find_beside(const char *program, const char *name, char found[PATH_MAX],
                                 rk_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(program, '/') - program), program, name);
    return realpath(path, found) ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot find %s", path);
}

reknit_status rk_installation_find(rk_installation *found, rk_error *error) {
    if (!realpath("/proc/self/exe", found->reknit)) {
        return RK_FAIL_ERRNO(error, "cannot find this program through /proc/self/exe");
    }
    RK_TRY(find_beside(found->reknit, EXEC_NAME, found->exec, error));
    RK_TRY(find_beside(found->reknit, "../lib/" LIBRARY_NAME, found->library, error));
    return find_beside(found->library, RK_PYTHON_NAME, found->python, error);
}

static bool copy_bytes(int from, int to) {
    char block[1 << 16];
    ssize_t length = 0;
    while ((length = read(from, block, sizeof block)) > 0) {
        for (ssize_t done = 0; done < length;) {
            ssize_t written = write(to, block + done, (size_t)(length - done));
            if (written < 0) {
                return false;
            }
            done += written;
        }
    }
    return length == 0;
}

/* By renaming, since the trainer may be running the copy that an earlier sidecar made. */
static reknit_status copy_file(const char *source, const char *directory, const char *name,
                               rk_error *error) {
    char path[PATH_MAX];
    char draft[PATH_MAX];
    RK_TRY(rk_path_join(path, directory, name, error));
    RK_TRY(rk_path_join(draft, directory, ".installing-XXXXXX", error));
    int from = open(source, O_RDONLY | O_CLOEXEC);
    if (from < 0) {
        return RK_FAIL_ERRNO(error, "cannot read %s", source);
    }
    int to = mkostemp(draft, O_CLOEXEC);
    reknit_status status = REKNIT_OK;
    if (to < 0 || !copy_bytes(from, to) || fchmod(to, 0755) != 0) {
        status = RK_FAIL_ERRNO(error, "cannot write %s", path);
    }
    close(from);
    if (to < 0) {
        return status;
    }
    close(to);
    if (status == REKNIT_OK && rename(draft, path) != 0) {
        status = RK_FAIL_ERRNO(error, "cannot replace %s", path);
    }
    unlink(draft);
    return status;
}

static int is_source(const struct dirent *entry) {
    return entry->d_name[0] != '.' && strcmp(entry->d_name, "__pycache__") != 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): it is as deep as the package */
static reknit_status copy_tree(const char *from, const char *directory, const char *name,
                               rk_error *error) {
    char source[PATH_MAX];
    char target[PATH_MAX];
    RK_TRY(rk_path_join(source, from, name, error));
    RK_TRY(rk_path_join(target, directory, name, error));
    struct dirent **entries = NULL;
    int count = scandir(source, &entries, is_source, NULL);
    if (count < 0 && errno == ENOTDIR) {
        return copy_file(source, directory, name, error);
    }
    if (count < 0) {
        return RK_FAIL_ERRNO(error, "cannot read %s", source);
    }
    reknit_status status = REKNIT_OK;
    if ((mkdir(target, 0755) != 0 && errno != EEXIST) || chmod(target, 0755) != 0) {
        status = RK_FAIL_ERRNO(error, "cannot make %s", target);
    }
    for (int i = 0; i < count; i++) {
        if (status == REKNIT_OK) {
            status = copy_tree(source, target, entries[i]->d_name, error);
        }
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

/* A trainer that is linked against the library asks the loader for it by its soname. */
static reknit_status link_soname(const char *library, const char *directory, rk_error *error) {
    const char *name = strrchr(library, '/') + 1;
    if (strncmp(name, LIBRARY_NAME ".", sizeof LIBRARY_NAME) != 0) {
        return REKNIT_OK;
    }
    char soname[NAME_MAX + 1];
    char path[PATH_MAX];
    size_t length = sizeof LIBRARY_NAME + strcspn(name + sizeof LIBRARY_NAME, ".");
    snprintf(soname, sizeof soname, "%.*s", (int)length, name);
    RK_TRY(rk_path_join(path, directory, soname, error));
    if (symlink(LIBRARY_NAME, path) != 0 && errno != EEXIST) {
        return RK_FAIL_ERRNO(error, "cannot make %s", path);
    }
    return REKNIT_OK;
}

reknit_status rk_installation_copy(const char *directory, rk_error *error) {
    rk_installation found;
    RK_TRY(rk_installation_find(&found, error));
    RK_TRY(copy_file(found.exec, directory, EXEC_NAME, error));
    RK_TRY(copy_file(found.library, directory, LIBRARY_NAME, error));
    *strrchr(found.python, '/') = '\0';
    RK_TRY(copy_tree(found.python, directory, RK_PYTHON_NAME, error));
    return link_soname(found.library, directory, error);
}
