/* Finds the checkpoint to resume from. Checkpoints are tried from the newest, and each is one of
 * these cases:
 *
 *   not a checkpoint's name, or not a folder     somebody else's: ignored
 *   void after a rollback                        passed over
 *   no manifest                                  never finished, or being removed: passed over
 *   manifest torn, changed or misplaced          damaged
 *   written by another job since this one began  FAILED; damaged if it is of an earlier generation
 *   manifest whole, of a later format            FAILED, as an older one would lose work unnoticed
 *   file missing, torn, changed or misplaced     damaged
 *   the system refuses to show it                SYSTEM, as it may be sound
 *   every checksum holds                         the newest
 *
 * A damaged one is logged and passed over. If none is left, that is FAILED after any damage, and
 * "none" otherwise. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "disk/read.h"

enum {
    MAX_PASSES = 100
};

typedef enum {
    UNCOMMITTED,
    DAMAGED,
    VALID
} finding;

typedef struct {
    const char *directory;
    uint64_t job;
    int root;
    const rk_rollback *rollback;
    rk_disk_scan *scan;
    size_t damaged;  /* how many the last pass found so */
    rk_error damage; /* and what is wrong with them */
} search;

/* Its position is in an earlier job's count. */
static bool is_inherited(const rk_saved_id *id, const rk_rollback *rollback) {
    return rollback->generation == 0 ||
           (rollback->inherited.position > 0 && id->generation <= rollback->inherited.generation);
}

bool rk_disk_is_void(const rk_saved_id *id, const rk_rollback *rollback) {
    if (is_inherited(id, rollback)) {
        return rollback->generation > 0 && rk_disk_compare(id, &rollback->inherited) > 0;
    }
    return id->generation < rollback->generation && id->position > rollback->to.position;
}

static reknit_status verify(int root, const rk_saved_id *id, rk_disk_header *common,
                            rk_error *error) {
    rk_stored_checkpoint stored;
    reknit_status status = rk_stored_open(&stored, root, id, error);
    if (status == REKNIT_OK) {
        *common = stored.common;
        status = rk_stored_verify(&stored, RK_DISK_EVERY_BYTE, error);
    }
    rk_stored_close(&stored);
    return status;
}

/* With DAMAGED, `error` says how. */
static reknit_status examine(int root, const rk_saved_id *id, finding *found,
                             rk_disk_header *common, rk_error *error) {
    *found = UNCOMMITTED;
    int folder = rk_disk_open_folder(root, rk_disk_folder_name(id));
    if (folder < 0) {
        bool absent = errno == ENOTDIR || errno == ELOOP || errno == ENOENT || errno == ESTALE;
        return absent ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot open it");
    }
    reknit_status status = REKNIT_OK;
    if (rk_disk_is_committed(folder)) {
        status = verify(root, id, common, error);
        *found = status == REKNIT_OK ? VALID : rk_disk_is_committed(folder) ? DAMAGED : UNCOMMITTED;
    }
    close(folder);
    if (status == RK_DISK_TOO_NEW) {
        return REKNIT_FAILED;
    }
    return status == RK_DISK_DAMAGED || *found == UNCOMMITTED ? REKNIT_OK : status;
}

static void note_damage(search *task, const rk_saved_id *id, const rk_error *how) {
    rk_disk_name name = rk_disk_folder_name(id);
    rk_log(RK_WARN, "checkpoint_damaged",
           RK_FIELDS(RK_NUMBER("step", id->step), RK_TEXT("directory", task->directory),
                     RK_TEXT("checkpoint", name.text)),
           "Passing over a damaged checkpoint: %s", how->text);
    rk_text_append(task->damage.text, sizeof task->damage.text, "%sin %s, %s",
                   task->damaged > 0 ? "; " : "", name.text, how->text);
    task->damaged++;
}

static reknit_status find_newest(search *task, const rk_checkpoint_list *list, rk_error *error) {
    task->scan->last_generation = list->count > 0 ? list->ids[0].generation : 0;
    task->damaged = 0;
    task->damage.text[0] = '\0';
    for (size_t i = 0; i < list->count; i++) {
        const rk_saved_id *id = &list->ids[i];
        finding found = UNCOMMITTED;
        rk_disk_header common;
        if (!rk_disk_is_void(id, task->rollback)) {
            RK_TRY(rk_disk_prefix_error(examine(task->root, id, &found, &common, error),
                                        task->directory, id, error));
        }
        if (found == VALID && !is_inherited(id, task->rollback) && common.job != task->job &&
            common.job != 0) {
            if (id->generation >= task->rollback->generation) {
                return RK_FAIL(error, REKNIT_FAILED,
                               "checkpoint-dir %s has been used by another job since this one "
                               "began: %s is that job's. Give each job a directory of its own",
                               task->directory, rk_disk_folder_name(id).text);
            }
            found = DAMAGED;
            rk_error_set(error, "its files are another job's");
        }
        if (found == VALID) {
            task->scan->of_this_job = common.job == task->job;
            task->scan->newest = *id;
            memcpy(task->scan->environment, common.environment, sizeof common.environment);
            return REKNIT_OK;
        }
        if (found == DAMAGED) {
            note_damage(task, id, error);
        }
    }
    return REKNIT_OK;
}

/* Oldest first. A manifest goes only once a newer one is there, so this order cannot miss both. */
static size_t count_committed(const search *task, const rk_checkpoint_list *list) {
    size_t count = 0;
    for (size_t i = list->count; i-- > 0;) {
        int folder = rk_disk_open_folder(task->root, rk_disk_folder_name(&list->ids[i]));
        if (folder >= 0 && !rk_disk_is_void(&list->ids[i], task->rollback) &&
            rk_disk_is_committed(folder)) {
            count++;
        }
        rk_disk_close(folder);
    }
    return count;
}

/* Other pods may commit one that we have passed, or make a new one, and prune the rest. */
static bool stood_still(const search *task, const rk_checkpoint_list *searched) {
    rk_checkpoint_list now = {0};
    rk_error ignored;
    bool same =
        count_committed(task, searched) == task->damaged &&
        rk_disk_list_checkpoints(task->root, &now, &ignored) == REKNIT_OK &&
        now.count == searched->count &&
        (now.count == 0 || memcmp(now.ids, searched->ids, now.count * sizeof *now.ids) == 0);
    free(now.ids);
    return same;
}

/* Finding none counts only if the directory stood still meanwhile. */
static reknit_status search_until_settled(search *task, rk_error *error) {
    for (int pass = 0; pass < MAX_PASSES; pass++) {
        rk_checkpoint_list list;
        RK_TRY(rk_disk_prefix_error(rk_disk_list_checkpoints(task->root, &list, error),
                                    task->directory, NULL, error));
        reknit_status status = find_newest(task, &list, error);
        bool settled =
            status != REKNIT_OK || task->scan->newest.position != 0 || stood_still(task, &list);
        free(list.ids);
        if (settled) {
            return status;
        }
    }
    return RK_FAIL(error, REKNIT_UNAVAILABLE,
                   "checkpoint-dir %s keeps changing; does another job use it?", task->directory);
}

reknit_status rk_disk_find_newest(const rk_disk *disk, const rk_rollback *rollback,
                                  rk_disk_scan *scan, rk_error *error) {
    const char *directory = disk->directory;
    *scan = (rk_disk_scan){0};
    int root = rk_disk_open_directory(directory);
    if (root < 0) {
        return errno == ENOENT ? REKNIT_OK
                               : RK_FAIL_ERRNO(error, "cannot open checkpoint-dir %s", directory);
    }
    search task = {
        .directory = directory, .job = disk->job, .root = root, .rollback = rollback, .scan = scan};
    reknit_status status = search_until_settled(&task, error);
    close(root);
    if (status == REKNIT_OK && scan->newest.position == 0 && task.damaged > 0) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "checkpoint-dir %s has checkpoints, but none is valid (restore one, or move "
                       "them away to start afresh): %s",
                       directory, task.damage.text);
    }
    return status;
}

static reknit_status commit_if_whole(int root, const rk_saved_id *id, rk_error *error) {
    rk_stored_checkpoint stored;
    reknit_status status = rk_stored_open_uncommitted(&stored, root, id, error);
    if (status == REKNIT_OK) {
        status = rk_stored_verify(&stored, RK_DISK_EVERY_BYTE, error);
    }
    if (status == REKNIT_OK && !rk_disk_is_committed(stored.folder)) {
        if (unlinkat(stored.folder, RK_DISK_MANIFEST, 0) != 0) {
            unlinkat(stored.folder, RK_DISK_MANIFEST, AT_REMOVEDIR);
        }
        status = rk_stored_write_manifest(&stored, error);
    }
    rk_stored_close(&stored);
    return status;
}

/* A job that is killed as it writes its first checkpoint leaves an unfinished one, and no other. */
static reknit_status commit_newest_whole(const char *directory, int root, bool *committed,
                                         rk_error *error) {
    rk_checkpoint_list list;
    RK_TRY(rk_disk_list_checkpoints(root, &list, error));
    rk_error flaws = {""};
    for (size_t i = 0; i < list.count && !*committed; i++) {
        rk_disk_name name = rk_disk_folder_name(&list.ids[i]);
        *committed = commit_if_whole(root, &list.ids[i], error) == REKNIT_OK;
        if (*committed) {
            rk_log(RK_WARN, "checkpoint_repaired",
                   RK_FIELDS(RK_NUMBER("step", list.ids[i].step), RK_TEXT("directory", directory),
                             RK_TEXT("checkpoint", name.text)),
                   "No checkpoint had a manifest. This one is whole, and has been given one.");
        } else {
            rk_text_append(flaws.text, sizeof flaws.text, "%sin %s, %s", i > 0 ? "; " : "",
                           name.text, error->text);
        }
    }
    free(list.ids);
    if (*committed || !flaws.text[0] || faccessat(root, RK_DISK_NO_CHECKPOINT_YET, F_OK, 0) == 0) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_FAILED,
                   "it has checkpoints, but none is whole (restore one, or move them away to start "
                   "afresh): %s",
                   flaws.text);
}

/* As when one was copied in to resume from, and given a shorter name. */
static reknit_status refuse_renamed(int root, rk_error *error) {
    rk_disk_listing listing = rk_disk_list_quietly(root);
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < listing.count && status == REKNIT_OK; i++) {
        const char *name = listing.names[i];
        rk_saved_id id;
        int folder = name[0] == '.' || rk_disk_parse_folder_name(name, &id)
                         ? -1
                         : openat(root, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (folder >= 0 &&
            faccessat(folder, rk_disk_part_name((rk_disk_part){0}).text, F_OK, 0) == 0) {
            status =
                RK_FAIL(error, REKNIT_FAILED,
                        "%.100s is a checkpoint under another name. To resume, give it the name "
                        "that its " RK_DISK_MANIFEST " has; to start afresh, move it away",
                        name);
        }
        rk_disk_close(folder);
    }
    rk_disk_listing_free(&listing);
    return status;
}

static void start_from_zero(const char *directory, int root) {
    rk_disk_listing listing = rk_disk_list_quietly(root);
    const char *other = NULL;
    for (size_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        other = name[0] == '.' || strcmp(name, "lost+found") == 0 ? other : name;
    }
    rk_log(other ? RK_WARN : RK_INFO, "starting_from_zero",
           RK_FIELDS(RK_TEXT("directory", directory)),
           "checkpoint-dir has no checkpoint to resume from, so the job starts from the "
           "beginning.%s%s",
           other ? " It does hold other things, such as " : "", other ? other : "");
    rk_disk_listing_free(&listing);
    int ignored = rk_disk_put_file(root, RK_DISK_NO_CHECKPOINT_YET, &(rk_buffer){0});
    (void)ignored;
}

reknit_status rk_disk_find_start(const rk_disk *disk, rk_disk_scan *scan, rk_error *error) {
    RK_TRY(rk_disk_find_newest(disk, &(rk_rollback){0}, scan, error));
    if (scan->newest.position > 0) {
        return REKNIT_OK;
    }
    int root = rk_disk_open_directory(disk->directory);
    bool committed = false;
    reknit_status status = commit_newest_whole(disk->directory, root, &committed, error);
    if (status == REKNIT_OK && !committed) {
        status = refuse_renamed(root, error);
    }
    if (status == REKNIT_OK && !committed) {
        start_from_zero(disk->directory, root);
    }
    rk_disk_close(root);
    RK_TRY(rk_disk_prefix_error(status, disk->directory, NULL, error));
    return committed ? rk_disk_find_newest(disk, &(rk_rollback){0}, scan, error) : REKNIT_OK;
}
