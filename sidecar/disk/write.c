/* Writes a checkpoint's files, and seals it. */
#include <errno.h>
#include <unistd.h>

#include "base/text.h"
#include "disk/manifest.h"
#include "disk/prune.h"

typedef struct {
    const rk_saved_id *id;
    rk_disk_header header;
    const rk_saved_common *common; /* NULL for a local part */
    rk_bytes local;
} writing;

/* Returns 0 or an errno. */
static int put_part(int folder, writing *task) {
    rk_disk_header *header = &task->header;
    rk_buffer head = {0};
    /* For its length, which the payload does not change. */
    rk_disk_put_header(&head, task->id, header);
    rk_disk_output output;
    rk_disk_output_start(&output, folder, head.length);
    if (task->common) {
        rk_disk_put_common(&output, task->common);
    } else {
        rk_disk_output_put(&output, task->local.bytes, task->local.length);
    }
    header->payload_checksum = rk_disk_output_end_payload(&output);
    header->payload_length = output.offset - head.length;
    rk_buffer_clear(&head);
    rk_disk_put_header(&head, task->id, header);
    int failure = rk_disk_output_finish(&output, &head, rk_disk_part_name(header->part.slot).text);
    rk_buffer_free(&head);
    return failure;
}

static bool is_already_there(int folder, const writing *task) {
    rk_disk_header found;
    rk_error ignored;
    return rk_disk_peek(folder, task->id, task->header.part.slot, &found, &ignored) == REKNIT_OK &&
           found.part.checksum == task->header.part.checksum;
}

/* Returns 0 or an errno. A file is never replaced, as a manifest may list it already. */
static int try_write(int root, writing *task) {
    int folder = rk_disk_make_folder(root, task->id);
    if (folder < 0) {
        return errno;
    }
    int failure = put_part(folder, task);
    if (failure == EEXIST && is_already_there(folder, task)) {
        failure = 0;
    }
    close(folder);
    return failure;
}

static reknit_status write_part(const char *directory, writing *task, rk_error *error) {
    if (task->id->position == 0) {
        return RK_FAIL(error, REKNIT_INVALID, "no checkpoint has the position 0");
    }
    int root = rk_disk_open_directory(directory);
    int failure = root < 0 ? errno : try_write(root, task);
    if (rk_disk_means_no_room(failure) && rk_disk_make_room(root, task->id)) {
        failure = try_write(root, task);
    }
    rk_disk_close(root);
    rk_disk_name name = rk_disk_part_name(task->header.part.slot);
    if (failure == EEXIST) {
        return RK_FAIL(error, REKNIT_MISMATCH, "a different %s is there already", name.text);
    }
    errno = failure;
    return failure ? RK_FAIL_ERRNO(error, "cannot write %s", name.text) : REKNIT_OK;
}

reknit_status rk_disk_write_common(const char *directory, const rk_saved_id *id,
                                   const rk_saved_common *common, rk_error *error) {
    RK_TRY(rk_disk_prefix_error(rk_disk_check_common(common, error), directory, id, error));
    writing task = {.id = id,
                    .header = {.part.slot = RK_DISK_COMMON,
                               .workers = common->workers,
                               .local_owners = common->local_owners},
                    .common = common};
    rk_text_copy(task.header.environment, sizeof task.header.environment, common->environment);
    return rk_disk_prefix_error(write_part(directory, &task, error), directory, id, error);
}

reknit_status rk_disk_write_local(const char *directory, const rk_saved_id *id, uint32_t slot,
                                  rk_bytes local, rk_error *error) {
    RK_ASSERT(slot < RK_MAX_WORKERS);
    writing task = {.id = id, .header.part.slot = slot, .local = local};
    return rk_disk_prefix_error(write_part(directory, &task, error), directory, id, error);
}

static bool is_missing(int folder, uint32_t slot) {
    struct stat found;
    return fstatat(folder, rk_disk_part_name(slot).text, &found, 0) != 0 &&
           (errno == ENOENT || errno == ESTALE);
}

static bool has_all_files(int folder, const rk_disk_header *common) {
    for (uint32_t slot = 0; slot < common->workers; slot++) {
        if (rk_slot_set_has(&common->local_owners, slot) && is_missing(folder, slot)) {
            return false;
        }
    }
    return !is_missing(folder, RK_DISK_COMMON);
}

/* Leaves `sealed` false if a pruner has given the checkpoint up. */
static reknit_status write_manifest(int folder, const rk_saved_id *id, const rk_disk_header *common,
                                    bool *sealed, rk_error *error) {
    rk_disk_manifest manifest = {.count = 1, .parts = {common->part}};
    for (uint32_t slot = 0; slot < common->workers; slot++) {
        if (rk_slot_set_has(&common->local_owners, slot)) {
            rk_disk_header local;
            RK_TRY(rk_disk_peek(folder, id, slot, &local, error));
            manifest.parts[manifest.count++] = local.part;
        }
    }
    rk_buffer text = {0};
    rk_disk_put_manifest(&text, id, common->workers, &manifest);
    int failure = rk_disk_put_file(folder, RK_DISK_MANIFEST, &text);
    rk_buffer_free(&text);
    /* Another writer's manifest serves as well, once it is durable. */
    if (rk_disk_means_no_room(failure) && rk_disk_is_committed(folder)) {
        failure = rk_disk_sync_directory(folder) == 0 ? 0 : errno;
    }
    if (failure && failure != EEXIST && failure != ENOENT) {
        errno = failure;
        return RK_FAIL_ERRNO(error, "cannot write " RK_DISK_MANIFEST);
    }
    *sealed = rk_disk_is_committed(folder);
    return REKNIT_OK;
}

/* A file that is missing is no failure: it is yet to come, or a newer checkpoint has pruned it. */
static reknit_status seal_folder(int folder, const rk_saved_id *id, bool *sealed, rk_error *error) {
    if (is_missing(folder, RK_DISK_COMMON)) {
        return REKNIT_OK;
    }
    rk_disk_header common;
    reknit_status status = rk_disk_peek(folder, id, RK_DISK_COMMON, &common, error);
    if (status != REKNIT_OK) {
        return is_missing(folder, RK_DISK_COMMON) ? REKNIT_OK : status;
    }
    if (!has_all_files(folder, &common)) {
        return REKNIT_OK;
    }
    status = write_manifest(folder, id, &common, sealed, error);
    if (has_all_files(folder, &common)) {
        return status;
    }
    /* It was pruned as we worked, and a manifest alone would look like damage. */
    unlinkat(folder, RK_DISK_MANIFEST, 0);
    *sealed = false;
    return REKNIT_OK;
}

reknit_status rk_disk_commit(const char *directory, const rk_saved_id *id, bool *sealed,
                             rk_error *error) {
    *sealed = false;
    int root = rk_disk_open_directory(directory);
    if (root < 0) {
        return RK_FAIL_ERRNO(error, "cannot open checkpoint-dir %s", directory);
    }
    reknit_status status = REKNIT_OK;
    int folder = rk_disk_open_folder(root, id);
    if (folder >= 0) {
        status = seal_folder(folder, id, sealed, error);
        close(folder);
    } else if (errno != ENOENT && errno != ESTALE) {
        status = RK_FAIL_ERRNO(error, "cannot open it");
    }
    if (*sealed) {
        rk_disk_prune(root, id);
    }
    close(root);
    return rk_disk_prefix_error(status, directory, id, error);
}
