#include "cli/workspace.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/nccl_files.h"
#include "net/credentials.h"

enum {
    PART_CREDENTIALS,
    PART_ROSTER,
    PART_FIRST_WORKER
};

rk_short_text rk_worker_name(uint32_t id) {
    rk_short_text name;
    snprintf(name.text, sizeof name.text, "worker-%u", id);
    return name;
}

static reknit_status part_path(const rk_workspace *workspace, uint32_t part, char path[PATH_MAX],
                               rk_error *error) {
    if (part >= PART_FIRST_WORKER) {
        return rk_path_join(path, workspace->root, rk_worker_name(part - PART_FIRST_WORKER).text,
                            error);
    }
    return rk_path_join(path, workspace->root, part == PART_ROSTER ? "roster" : "credentials",
                        error);
}

static reknit_status make_root(rk_workspace *workspace, const char *directory, rk_error *error) {
    char temporary[PATH_MAX];
    if (directory) {
        workspace->made_root = mkdir(directory, 0700) == 0;
    } else {
        const char *parent = getenv("TMPDIR");
        RK_TRY(
            rk_path_join(temporary, parent && parent[0] ? parent : "/tmp", "reknit-XXXXXX", error));
        workspace->made_root = mkdtemp(temporary) != NULL;
        directory = temporary;
    }
    if ((!workspace->made_root && errno != EEXIST) || !realpath(directory, workspace->root)) {
        return RK_FAIL_ERRNO(error, "cannot make the directory %s", directory);
    }
    return REKNIT_OK;
}

static reknit_status make_parts(rk_workspace *workspace, uint32_t workers, rk_error *error) {
    for (; workspace->made_parts < PART_FIRST_WORKER + workers; workspace->made_parts++) {
        char path[PATH_MAX];
        RK_TRY(part_path(workspace, workspace->made_parts, path, error));
        if (mkdir(path, 0700) == 0) {
            continue;
        }
        if (errno != EEXIST) {
            return RK_FAIL_ERRNO(error, "cannot make the directory %s", path);
        }
        return RK_FAIL(error, REKNIT_INVALID,
                       "%s exists already, as if from another job; choose another --dir", path);
    }
    RK_TRY(part_path(workspace, PART_ROSTER, workspace->roster, error));
    return part_path(workspace, PART_CREDENTIALS, workspace->credentials, error);
}

static reknit_status make_credentials(const char *directory, rk_error *error) {
    rk_credentials credentials = {0};
    RK_TRY(rk_credentials_create(&credentials, error));
    reknit_status status = rk_credentials_save(&credentials, directory, error);
    rk_credentials_free(&credentials);
    return status;
}

reknit_status rk_workspace_create(rk_workspace *workspace, const char *directory, uint32_t workers,
                                  rk_error *error) {
    *workspace = (rk_workspace){0};
    RK_TRY(make_root(workspace, directory, error));
    reknit_status status = make_parts(workspace, workers, error);
    if (status == REKNIT_OK) {
        status = make_credentials(workspace->credentials, error);
    }
    if (status != REKNIT_OK) {
        rk_workspace_remove(workspace);
    }
    return status;
}

static int remove_entry(const char *path, const struct stat *details, int kind, struct FTW *place) {
    (void)details;
    (void)kind;
    (void)place;
    remove(path);
    return 0;
}

void rk_workspace_remove(const rk_workspace *workspace) {
    for (uint32_t part = 0; part < workspace->made_parts; part++) {
        char path[PATH_MAX];
        rk_error ignored;
        if (part_path(workspace, part, path, &ignored) == REKNIT_OK) {
            rk_nccl_files_remove_abandoned(path);
            nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
        }
    }
    if (workspace->made_root) {
        rmdir(workspace->root);
    }
}
