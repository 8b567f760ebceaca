#include "disk/prune.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "disk/manifest.h"

static void remove_files(int folder) {
    DIR *entries = rk_disk_entries(folder);
    if (!entries) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(entries));) {
        uint32_t slot;
        if (rk_disk_parse_part_name(entry->d_name, &slot) || rk_disk_is_temporary(entry->d_name)) {
            unlinkat(folder, entry->d_name, 0);
        }
    }
    closedir(entries);
}

/* The folder stays if it holds anything of somebody else's. */
static void remove_folder(int root, int folder, const rk_saved_id *id) {
    remove_files(folder);
    unlinkat(folder, RK_DISK_MANIFEST, AT_REMOVEDIR);
    unlinkat(root, rk_disk_folder_name(id).text, AT_REMOVEDIR);
}

/* A slow pod may be about to seal it, and a third would then count on it. So we first take the
 * manifest's name with a directory: either we get it or the sealer does, on NFS too. A disk too
 * full for that has no room for a manifest either. */
static bool remove_unsealed(int root, int folder, const rk_saved_id *id) {
    if (mkdirat(folder, RK_DISK_MANIFEST, 0700) != 0 &&
        ((errno != EEXIST && !rk_disk_means_no_room(errno)) || rk_disk_is_committed(folder))) {
        return false;
    }
    remove_folder(root, folder, id);
    return true;
}

/* The manifest goes first, so that a removal that is cut short does not look like damage. */
static void remove_superseded(int root, int folder, const rk_saved_id *id) {
    if (rk_disk_is_committed(folder)) {
        rk_disk_manifest manifest;
        rk_error ignored;
        reknit_status status = rk_disk_get_manifest(folder, id, &manifest, &ignored);
        if ((status != REKNIT_OK && status != RK_DISK_DAMAGED) ||
            unlinkat(folder, RK_DISK_MANIFEST, 0) != 0 || rk_disk_sync_directory(folder) != 0) {
            return;
        }
    }
    remove_folder(root, folder, id);
}

/* The job may have left an earlier generation because its last checkpoint was damaged, so one of
 * those is read in full. One at or beyond our position was made void by the rollback. */
static bool can_fall_back_on(int folder, const rk_saved_id *id, const rk_saved_id *sealed) {
    bool earlier = id->generation < sealed->generation;
    if (earlier && id->position >= sealed->position) {
        return false;
    }
    rk_disk_header common;
    rk_error ignored;
    return rk_disk_verify(folder, id, earlier ? RK_DISK_EVERY_BYTE : RK_DISK_HEADERS, &common,
                          &ignored) == REKNIT_OK;
}

/* A directory that cannot be listed gives none. */
static rk_disk_list list_older(int root, const rk_saved_id *id) {
    rk_disk_list list;
    rk_error ignored;
    if (rk_disk_list_folders(root, &list, &ignored) != REKNIT_OK) {
        return (rk_disk_list){0};
    }
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++) {
        if (rk_disk_compare(&list.ids[i], id) < 0) {
            list.ids[count++] = list.ids[i];
        }
    }
    list.count = count;
    return list;
}

void rk_disk_prune(int root, const rk_saved_id *id) {
    rk_disk_list older = list_older(root, id);
    bool have_fallback = false;
    for (size_t i = 0; i < older.count; i++) {
        const rk_saved_id *other = &older.ids[i];
        int folder = rk_disk_open_real_folder(root, other);
        if (folder < 0) {
            continue;
        }
        if (have_fallback) {
            remove_superseded(root, folder, other);
        } else if (rk_disk_is_committed(folder) || !remove_unsealed(root, folder, other)) {
            have_fallback = i + 1 < older.count && can_fall_back_on(folder, other, id);
        }
        close(folder);
    }
    free(older.ids);
}

static bool is_idle(int folder) {
    DIR *entries = rk_disk_entries(folder);
    if (!entries) {
        return false;
    }
    bool idle = true;
    for (const struct dirent *entry; idle && (entry = readdir(entries));) {
        idle = strcmp(entry->d_name, "..") == 0 || !rk_disk_is_fresh(folder, entry->d_name);
    }
    closedir(entries);
    return idle;
}

bool rk_disk_make_room(int root, const rk_saved_id *id) {
    rk_disk_list older = list_older(root, id);
    bool removed = false;
    for (size_t i = 0; i < older.count; i++) {
        int folder = rk_disk_open_real_folder(root, &older.ids[i]);
        if (folder >= 0 && is_idle(folder) && remove_unsealed(root, folder, &older.ids[i])) {
            removed = true;
        }
        rk_disk_close(folder);
    }
    free(older.ids);
    return removed;
}
