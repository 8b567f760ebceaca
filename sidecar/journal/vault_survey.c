/* Recovery. Checkpoints are tried from the newest, and each is one of these cases:
 *
 *   not a checkpoint's name, or not a folder     somebody else's: ignored
 *   void after a rollback                        passed over
 *   no manifest                                  never finished, or being removed: passed over
 *   manifest torn, changed or misplaced          damaged
 *   manifest whole, of a later format            FAILED, as an older one would lose work unnoticed
 *   file missing, torn, changed or misplaced     damaged
 *   the system refuses to show it                SYSTEM, as it may be sound
 *   every checksum holds                         the newest
 *
 * A damaged one is logged and passed over. If none is left, that is FAILED after any damage, and
 * "none" otherwise. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "journal/vault_manifest.h"

enum {
    MAX_LISTINGS = 100
};

typedef enum {
    UNSEALED,
    DAMAGED,
    VALID
} finding;

typedef struct {
    const char *directory;
    int root;
    const rk_rollback *rollback;
    rk_survey *survey;
} search;

static bool is_void(const rk_saved_id *id, const rk_rollback *rollback) {
    return id->generation < rollback->generation && id->position > rollback->to.position;
}

/* With DAMAGED, `error` says how. */
static reknit_status examine(int root, const rk_saved_id *id, finding *found,
                             rk_vault_header *common, rk_error *error) {
    *found = UNSEALED;
    int folder = rk_vault_open_folder(root, id);
    if (folder < 0) {
        bool absent = errno == ENOTDIR || errno == ELOOP || errno == ENOENT || errno == ESTALE;
        return absent ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot open it");
    }
    reknit_status status = REKNIT_OK;
    if (rk_vault_is_sealed(folder)) {
        status = rk_vault_verify(folder, id, RK_VAULT_EVERY_BYTE, common, error);
        *found = status == REKNIT_OK ? VALID : rk_vault_is_sealed(folder) ? DAMAGED : UNSEALED;
    }
    close(folder);
    if (status == RK_VAULT_TOO_NEW) {
        return REKNIT_FAILED;
    }
    return status == RK_VAULT_DAMAGED ? REKNIT_OK : status;
}

static void log_damage(const search *task, const rk_saved_id *id, const rk_error *damage) {
    rk_log(RK_WARN, "checkpoint_damaged",
           RK_FIELDS(RK_NUMBER("step", id->step), RK_TEXT("directory", task->directory),
                     RK_TEXT("checkpoint", rk_vault_folder_name(id).text)),
           "Passing over a damaged checkpoint: %s", damage->text);
}

/* `damage` gathers what is wrong with those that it passes over. */
static reknit_status find_newest(const search *task, const rk_vault_list *list, rk_error *damage,
                                 rk_error *error) {
    for (size_t i = 0; i < list->count; i++) {
        const rk_saved_id *id = &list->ids[i];
        finding found = UNSEALED;
        rk_vault_header common;
        if (!is_void(id, task->rollback)) {
            RK_TRY(rk_vault_blame(examine(task->root, id, &found, &common, error), task->directory,
                                  id, error));
        }
        if (found == VALID) {
            task->survey->newest = *id;
            task->survey->workers = common.workers;
            memcpy(task->survey->environment, common.environment, sizeof common.environment);
            return REKNIT_OK;
        }
        if (found == DAMAGED) {
            log_damage(task, id, error);
            rk_text_append(damage->text, sizeof damage->text, "%sin %s, %s",
                           damage->text[0] ? "; " : "", rk_vault_folder_name(id).text, error->text);
        }
    }
    return REKNIT_OK;
}

static bool same_folders(const rk_vault_list *a, const rk_vault_list *b) {
    return a->count == b->count &&
           (a->count == 0 || memcmp(a->ids, b->ids, a->count * sizeof *a->ids) == 0);
}

/* Other pods may seal new checkpoints and prune all that we listed, so finding none counts only if
 * the directory stood still meanwhile. */
static reknit_status search_until_settled(const search *task, rk_error *damage, rk_error *error) {
    rk_vault_list searched = {0};
    reknit_status status = REKNIT_OK;
    for (int listings = 0; status == REKNIT_OK && task->survey->newest.position == 0; listings++) {
        rk_vault_list list;
        status = rk_vault_list_folders(task->root, &list, error);
        if (status == REKNIT_OK && listings == MAX_LISTINGS) {
            status =
                RK_FAIL(error, REKNIT_UNAVAILABLE, "it keeps changing; does another job use it?");
        }
        status = rk_vault_blame(status, task->directory, NULL, error);
        bool settled = same_folders(&list, &searched);
        free(searched.ids);
        searched = list;
        if (status != REKNIT_OK || settled) {
            break;
        }
        task->survey->last_generation = list.count > 0 ? list.ids[0].generation : 0;
        damage->text[0] = '\0';
        status = find_newest(task, &list, damage, error);
    }
    free(searched.ids);
    return status;
}

reknit_status rk_vault_survey(const char *directory, const rk_rollback *rollback, rk_survey *survey,
                              rk_error *error) {
    *survey = (rk_survey){0};
    int root = rk_vault_open_directory(directory);
    if (root < 0) {
        return errno == ENOENT ? REKNIT_OK
                               : RK_FAIL_ERRNO(error, "cannot open checkpoint-dir %s", directory);
    }
    rk_error damage = {""};
    reknit_status status =
        search_until_settled(&(search){directory, root, rollback, survey}, &damage, error);
    close(root);
    if (status == REKNIT_OK && survey->newest.position == 0 && damage.text[0]) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "checkpoint-dir %s has checkpoints, but none is valid (restore one, or move "
                       "them away to start afresh): %s",
                       directory, damage.text);
    }
    return status;
}
