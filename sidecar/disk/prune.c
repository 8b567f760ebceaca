#include "disk/prune.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "disk/read.h"

/* The done files go first, so that none vouches for a missing part. Shares are kept if their number
 * is in `kept`, less one. */
static void remove_parts(int folder, const rk_slot_set *kept) {
    rk_disk_listing listing = rk_disk_list_quietly(folder);
    for (size_t i = 0; i < 2 * listing.count; i++) {
        const char *name = listing.names[i % listing.count];
        rk_disk_part part;
        bool is_part = i < listing.count ? rk_disk_parse_done_name(name, &part)
                                         : rk_disk_parse_part_name(name, &part);
        if (is_part ? part.kind != RK_PART_FROZEN || !rk_slot_set_has(kept, part.shares - 1)
                    : rk_disk_is_temporary(name)) {
            unlinkat(folder, name, 0);
        }
    }
    rk_disk_listing_free(&listing);
}

/* The manifest goes first, so that a removal that is cut short does not look like damage. One of a
 * later format stays, and so does a folder that holds anything of somebody else's. */
static void remove_checkpoint(int root, int folder, const rk_saved_id *id) {
    if (rk_disk_is_committed(folder)) {
        rk_disk_manifest manifest;
        rk_error ignored;
        reknit_status status = rk_disk_get_manifest(folder, id, &manifest, &ignored);
        if ((status != REKNIT_OK && status != RK_DISK_DAMAGED) ||
            unlinkat(folder, RK_DISK_MANIFEST, 0) != 0 || rk_disk_sync_directory(folder) != 0) {
            return;
        }
    }
    remove_parts(folder, &(rk_slot_set){0});
    unlinkat(folder, RK_DISK_FINISHED, 0);
    if (unlinkat(folder, RK_DISK_MANIFEST, 0) != 0) {
        unlinkat(folder, RK_DISK_MANIFEST, AT_REMOVEDIR);
    }
    unlinkat(root, rk_disk_folder_name(id).text, AT_REMOVEDIR);
}

/* The job may have left an earlier generation because its last checkpoint was damaged, so one of
 * those is read in full. One of its own at or beyond our position was made void by the rollback. */
static bool can_fall_back_on(int root, uint64_t job, const rk_saved_id *id,
                             const rk_saved_id *committed) {
    bool earlier = id->generation < committed->generation;
    rk_stored_checkpoint stored;
    rk_error ignored;
    bool can = rk_stored_open(&stored, root, id, &ignored) == REKNIT_OK &&
               !(earlier && stored.common.job == job && id->position >= committed->position) &&
               rk_stored_verify(&stored, earlier ? RK_DISK_EVERY_BYTE : RK_DISK_HEADERS,
                                &ignored) == REKNIT_OK;
    rk_stored_close(&stored);
    return can;
}

/* A directory that cannot be listed gives none. */
static rk_checkpoint_list list_older(int root, const rk_saved_id *id) {
    rk_checkpoint_list list;
    rk_error ignored;
    if (rk_disk_list_checkpoints(root, &list, &ignored) != REKNIT_OK) {
        return (rk_checkpoint_list){0};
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

/* Adds the number of shares, less one, in which a checkpoint uses a frozen folder. False if that
 * cannot be told, as of one that is being written. */
static bool add_use(int root, const char *name, const rk_saved_id *newest, const char *frozen,
                    rk_slot_set *used) {
    rk_saved_id id;
    if (!rk_disk_parse_folder_name(name, &id)) {
        return true;
    }
    int folder = rk_disk_open_folder(root, rk_disk_folder_name(&id));
    bool known = rk_disk_compare(&id, newest) < 0;
    if (folder >= 0 && rk_disk_is_committed(folder)) {
        rk_disk_manifest manifest;
        rk_error ignored;
        known = rk_disk_get_manifest(folder, &id, &manifest, &ignored) == REKNIT_OK;
        uint32_t shares = known ? rk_disk_listed_frozen_shares(&manifest) : 0;
        if (shares > 0 && strcmp(manifest.frozen_folder.text, frozen) == 0) {
            rk_slot_set_add(used, shares - 1);
        }
    }
    rk_disk_close(folder);
    return known;
}

static void prune_frozen(int root, const rk_saved_id *newest) {
    rk_disk_listing listing = rk_disk_list_quietly(root);
    for (size_t i = 0; i < listing.count; i++) {
        const char *frozen = listing.names[i];
        rk_slot_set used = {0};
        bool known = rk_disk_is_frozen_folder(frozen);
        for (size_t j = 0; known && j < listing.count; j++) {
            known = add_use(root, listing.names[j], newest, frozen, &used);
        }
        int folder =
            known ? openat(root, frozen, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
        if (folder >= 0) {
            remove_parts(folder, &used);
            close(folder);
        }
        if (folder >= 0 && rk_slot_set_count(&used) == 0) {
            unlinkat(root, frozen, AT_REMOVEDIR);
        }
    }
    rk_disk_listing_free(&listing);
}

void rk_disk_prune(int root, uint64_t job, const rk_saved_id *id, const rk_rollback *rollback) {
    unlinkat(root, RK_DISK_NO_CHECKPOINT_YET, 0);
    rk_checkpoint_list older = list_older(root, id);
    size_t fallback = 0;
    while (fallback + 1 < older.count && (rk_disk_is_void(&older.ids[fallback], rollback) ||
                                          !can_fall_back_on(root, job, &older.ids[fallback], id))) {
        fallback++;
    }
    for (size_t i = fallback + 1; i < older.count; i++) {
        int folder = rk_disk_open_real_folder(root, rk_disk_folder_name(&older.ids[i]));
        if (folder >= 0) {
            remove_checkpoint(root, folder, &older.ids[i]);
            close(folder);
        }
    }
    free(older.ids);
    prune_frozen(root, id);
}

static bool is_idle(int folder) {
    rk_disk_listing listing = rk_disk_list_quietly(folder);
    bool idle = !rk_disk_is_fresh(folder, ".");
    for (size_t i = 0; idle && i < listing.count; i++) {
        idle = !rk_disk_is_fresh(folder, listing.names[i]);
    }
    rk_disk_listing_free(&listing);
    return idle;
}

bool rk_disk_make_room(int root, const rk_saved_id *id) {
    rk_checkpoint_list older = list_older(root, id);
    bool any = false;
    for (size_t i = 0; i < older.count; i++) {
        int folder = rk_disk_open_real_folder(root, rk_disk_folder_name(&older.ids[i]));
        bool uncommitted = folder >= 0 && !rk_disk_is_committed(folder);
        any |= uncommitted;
        if (uncommitted && is_idle(folder)) {
            remove_checkpoint(root, folder, &older.ids[i]);
        }
        rk_disk_close(folder);
    }
    free(older.ids);
    return any;
}
