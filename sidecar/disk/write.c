/* Writes one worker's files of a checkpoint, and commits a checkpoint that has all of its files. At
 * a job's start, proves that this can be done. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"
#include "disk/output.h"
#include "disk/prune.h"
#include "disk/read.h"

typedef struct {
    const rk_disk *disk;
    const rk_disk_contribution *contribution;
    rk_write_guard *guard;
    int root;
    int folder;
    int frozen_folder;
    bool no_room;
} writing;

static rk_disk_header header_of(const writing *task, rk_disk_part part) {
    const rk_disk_contribution *own = task->contribution;
    rk_disk_header header = {.file.part = part, .job = task->disk->job, .id = own->id};
    if (part.kind != RK_PART_SLOT && own->image.length > 0) {
        header.image = own->image;
        header.image_shares = own->shares;
    }
    return header;
}

static void start_part(const writing *task, int folder, rk_disk_header *header,
                       rk_disk_output *output) {
    rk_buffer head = {0};
    rk_disk_put_header(&head, header);
    rk_disk_output_start(output, folder, rk_disk_part_name(header->file.part).text, &head);
    rk_disk_output_start_blocks(output, header->file.checksum, task->guard);
    rk_buffer_free(&head);
}

static reknit_status fail_to_write(writing *task, const char *name, rk_error *error) {
    task->no_room |= rk_disk_means_no_room(errno);
    return RK_FAIL_ERRNO(error, "cannot write %s", name);
}

static reknit_status finish_part(writing *task, rk_disk_part part, rk_disk_output *output,
                                 rk_error *error) {
    reknit_status status = rk_disk_output_finish(output, error);
    task->no_room |= rk_disk_means_no_room(output->failure);
    RK_TRY(status);
    rk_disk_name done = rk_disk_done_name(part);
    errno = rk_disk_put_file(output->folder, done.text, &(rk_buffer){0});
    return errno == 0 || errno == EEXIST ? REKNIT_OK : fail_to_write(task, done.text, error);
}

static void stream_share(const writing *task, int folder, rk_disk_part part,
                         rk_disk_output *output) {
    rk_disk_header header = header_of(task, part);
    rk_disk_range range = rk_disk_share_range(&header.image, part);
    header.payload_length = range.length;
    start_part(task, folder, &header, output);
    rk_disk_output_put_image(output, range.offset, range.length);
}

/* An earlier checkpoint may have stored all of the frozen bytes, or this share, or a torn one. */
static bool must_write_frozen(const writing *task, rk_disk_part part) {
    int folder = task->frozen_folder;
    if (folder < 0 || faccessat(folder, rk_disk_done_name(part).text, F_OK, 0) == 0 ||
        rk_disk_frozen_shares(folder) > 0) {
        return false;
    }
    unlinkat(folder, rk_disk_part_name(part).text, 0);
    return true;
}

/* Training waits for the source to end, so both shares are read before either is synced. */
static reknit_status write_image(writing *task, rk_error *error) {
    const rk_disk_contribution *own = task->contribution;
    rk_disk_part changing = {RK_PART_IMAGE, own->share, own->shares};
    rk_disk_part frozen = {RK_PART_FROZEN, own->share, own->shares};
    rk_disk_output first, second;
    stream_share(task, task->folder, changing, &first);
    bool with_frozen = first.status == REKNIT_OK && must_write_frozen(task, frozen);
    if (with_frozen) {
        stream_share(task, task->frozen_folder, frozen, &second);
    }
    rk_write_guard_end_source(task->guard);
    reknit_status status = finish_part(task, changing, &first, error);
    reknit_status other = with_frozen ? finish_part(task, frozen, &second, error) : REKNIT_OK;
    return other != REKNIT_OK ? other : status;
}

static reknit_status write_common(writing *task, const rk_saved_common *common, rk_error *error) {
    rk_disk_header header = header_of(task, (rk_disk_part){0});
    header.payload_length = rk_disk_common_length(common);
    header.workers = common->workers;
    header.local_owners = common->local_owners;
    rk_text_copy(header.environment, sizeof header.environment, common->environment);
    rk_disk_output output;
    start_part(task, task->folder, &header, &output);
    rk_disk_put_common(&output, common);
    return finish_part(task, header.file.part, &output, error);
}

static reknit_status write_local(writing *task, uint32_t slot, const rk_bytes *local,
                                 rk_error *error) {
    rk_disk_header header = header_of(task, (rk_disk_part){RK_PART_SLOT, slot, 0});
    header.payload_length = local->length;
    rk_disk_output output;
    start_part(task, task->folder, &header, &output);
    rk_disk_output_put(&output, local->bytes, local->length);
    return finish_part(task, header.file.part, &output, error);
}

static reknit_status open_folders(writing *task, rk_error *error) {
    const rk_disk_contribution *own = task->contribution;
    if (access(task->disk->directory, F_OK) != 0 && errno == ENOENT) {
        RK_TRY(rk_disk_check(task->disk->directory, error));
    }
    if ((task->root = rk_disk_open_directory(task->disk->directory)) < 0 ||
        (task->folder = rk_disk_make_folder(task->root, rk_disk_folder_name(&own->id))) < 0) {
        return fail_to_write(task, "its folder", error);
    }
    rk_disk_name frozen = rk_disk_frozen_folder_name(&own->image);
    if (rk_image_frozen_length(&own->image) > 0 &&
        (task->frozen_folder = rk_disk_make_folder(task->root, frozen)) < 0) {
        return fail_to_write(task, frozen.text, error);
    }
    return REKNIT_OK;
}

static reknit_status write_files(writing *task, rk_error *error) {
    const rk_disk_contribution *own = task->contribution;
    if (own->id.position == 0) {
        return RK_FAIL(error, REKNIT_INVALID, "no checkpoint has the position 0");
    }
    if (own->common) {
        RK_TRY(rk_disk_check_common(own->common, error));
    }
    RK_TRY(open_folders(task, error));
    if (own->image.length > 0) {
        RK_TRY(write_image(task, error));
    }
    if (own->common) {
        RK_TRY(write_common(task, own->common, error));
    }
    for (size_t i = 0; i < own->replica_count; i++) {
        RK_TRY(write_local(task, own->replicas[i].slot, &own->replicas[i].bytes, error));
    }
    return own->local ? write_local(task, own->slot, own->local, error) : REKNIT_OK;
}

reknit_status rk_disk_write(const rk_disk *disk, const rk_disk_contribution *contribution,
                            rk_write_guard *guard, rk_error *error) {
    RK_ASSERT(contribution->slot < RK_MAX_WORKERS);
    RK_ASSERT(contribution->image.frozen_offset <= contribution->image.length);
    writing task = {disk, contribution, guard, -1, -1, -1, false};
    reknit_status status = write_files(&task, error);
    rk_write_guard_end_source(guard);
    if (task.no_room && rk_disk_make_room(task.root, &contribution->id)) {
        status = REKNIT_UNAVAILABLE;
    }
    rk_disk_close(task.frozen_folder);
    rk_disk_close(task.folder);
    rk_disk_close(task.root);
    return rk_disk_prefix_error(status, disk->directory, &contribution->id, error);
}

/* One listing, as a bucket takes a request for each name that is looked up. */
static bool has_all_files(int root, int folder, const rk_saved_id *id) {
    rk_slot_set slots = {0};
    uint32_t shares = 0;
    bool has_common = false;
    rk_disk_listing listing = rk_disk_list_quietly(folder);
    for (size_t i = 0; i < listing.count; i++) {
        rk_disk_part part;
        if (rk_disk_parse_done_name(listing.names[i], &part)) {
            has_common |= part.kind == RK_PART_COMMON;
            shares += part.kind == RK_PART_IMAGE;
            if (part.kind == RK_PART_SLOT) {
                rk_slot_set_add(&slots, part.index);
            }
        }
    }
    rk_disk_listing_free(&listing);
    rk_disk_header common;
    rk_error ignored;
    if (!has_common ||
        rk_disk_peek(folder, id, (rk_disk_part){0}, &common, &ignored) != REKNIT_OK ||
        !rk_slot_set_equal(&slots, &common.local_owners) || shares != common.image_shares) {
        return false;
    }
    if (rk_image_frozen_length(&common.image) == 0) {
        return true;
    }
    int frozen = rk_disk_open_folder(root, rk_disk_frozen_folder_name(&common.image));
    bool has_frozen = rk_disk_frozen_shares(frozen) > 0;
    rk_disk_close(frozen);
    return has_frozen;
}

static reknit_status write_manifest(int root, const rk_saved_id *id, rk_error *error) {
    rk_stored_checkpoint stored;
    reknit_status status = rk_stored_open_uncommitted(&stored, root, id, error);
    if (status == REKNIT_OK) {
        status = rk_stored_write_manifest(&stored, error);
    }
    rk_stored_close(&stored);
    return status;
}

/* Another worker may have written the manifest, and not yet synced it or the folder's name. */
static reknit_status make_durable(int root, int folder, rk_error *error) {
    int manifest = openat(folder, RK_DISK_MANIFEST, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (manifest >= 0) {
        fsync(manifest);
        close(manifest);
    }
    return rk_disk_sync_directory(folder) == 0 && rk_disk_sync_directory(root) == 0
               ? REKNIT_OK
               : RK_FAIL_ERRNO(error, "cannot sync it");
}

/* A file that is missing is no failure: it is yet to come, or a newer checkpoint has pruned it. */
static reknit_status commit_folder(int root, int folder, const rk_saved_id *id, bool *committed,
                                   rk_error *error) {
    if (!rk_disk_is_committed(folder) && has_all_files(root, folder, id)) {
        reknit_status status = write_manifest(root, id, error);
        if (!has_all_files(root, folder, id)) {
            /* It was pruned as we worked, and a manifest alone would look like damage. */
            unlinkat(folder, RK_DISK_MANIFEST, 0);
        } else if (!rk_disk_is_committed(folder)) {
            return status;
        }
    }
    if (rk_disk_is_committed(folder)) {
        RK_TRY(make_durable(root, folder, error));
        *committed = true;
    }
    return REKNIT_OK;
}

reknit_status rk_disk_commit(const rk_disk *disk, const rk_saved_id *id,
                             const rk_rollback *rollback, bool *committed, rk_error *error) {
    *committed = false;
    int root = rk_disk_open_directory(disk->directory);
    if (root < 0) {
        return RK_FAIL_ERRNO(error, "cannot open checkpoint-dir %s", disk->directory);
    }
    reknit_status status = REKNIT_OK;
    int folder = rk_disk_open_folder(root, rk_disk_folder_name(id));
    if (folder >= 0) {
        status = commit_folder(root, folder, id, committed, error);
        close(folder);
    } else if (errno != ENOENT && errno != ESTALE) {
        status = RK_FAIL_ERRNO(error, "cannot open it");
    }
    if (*committed) {
        rk_disk_prune(root, disk->job, id, rollback);
    }
    close(root);
    return rk_disk_prefix_error(status, disk->directory, id, error);
}

reknit_status rk_disk_write_finished(const char *directory, const rk_saved_id *id, uint64_t calls,
                                     rk_error *error) {
    int root = rk_disk_open_directory(directory);
    int folder = root < 0 ? -1 : rk_disk_open_folder(root, rk_disk_folder_name(id));
    rk_buffer text = {0};
    rk_put_format(&text, "%" PRIu64 "\n", calls);
    errno = folder < 0 ? errno : rk_disk_put_file(folder, RK_DISK_FINISHED, &text);
    reknit_status status = errno == 0 || errno == EEXIST
                               ? REKNIT_OK
                               : RK_FAIL_ERRNO(error, "cannot record that the run has finished");
    rk_buffer_free(&text);
    rk_disk_close(folder);
    rk_disk_close(root);
    return rk_disk_prefix_error(status, directory, id, error);
}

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

/* The file is empty, so that a job can still resume from a full disk. */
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
