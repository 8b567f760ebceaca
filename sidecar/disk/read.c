#include "disk/read.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"

static int folder_of(const rk_stored_checkpoint *stored, rk_disk_part part) {
    return part.kind == RK_PART_FROZEN ? stored->frozen_folder : stored->folder;
}

static bool belongs_with(const rk_disk_header *header, const rk_disk_header *common) {
    const rk_image_layout *image = &header->image;
    bool same_frozen = image->frozen_hash == common->image.frozen_hash &&
                       rk_image_frozen_length(image) == rk_image_frozen_length(&common->image);
    switch (header->file.part.kind) {
    case RK_PART_FROZEN:
        return same_frozen;
    case RK_PART_IMAGE:
        return same_frozen && image->length == common->image.length && header->job == common->job;
    default:
        return header->job == common->job;
    }
}

/* Leaves `input` at the payload. Close it even if this fails. */
static reknit_status open_part(const rk_stored_checkpoint *stored, rk_disk_part part,
                               rk_disk_input *input, rk_disk_header *header, rk_error *error) {
    rk_disk_name name = rk_disk_part_name(part);
    RK_TRY(rk_disk_input_open(input, folder_of(stored, part), name.text, error));
    RK_TRY(rk_disk_get_header(input, &stored->common.id, part, header, error));
    if (!belongs_with(header, &stored->common)) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s belongs to another job or model", name.text);
    }
    return REKNIT_OK;
}

static reknit_status check_listed(const rk_disk_file *found, const rk_disk_file *listed,
                                  rk_error *error) {
    if (found->size != listed->size || found->checksum != listed->checksum) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s is not the file that the manifest lists",
                       rk_disk_part_name(listed->part).text);
    }
    return REKNIT_OK;
}

static reknit_status open_listed(const rk_stored_checkpoint *stored, const rk_disk_file *listed,
                                 rk_disk_input *input, rk_disk_header *header, rk_error *error) {
    RK_TRY(open_part(stored, listed->part, input, header, error));
    return check_listed(&header->file, listed, error);
}

/* Later checkpoints would use a damaged frozen share too. With no done file, it is written anew. */
static reknit_status note_outcome(const rk_stored_checkpoint *stored, rk_disk_part part,
                                  reknit_status status) {
    if (status == RK_DISK_DAMAGED && part.kind == RK_PART_FROZEN) {
        unlinkat(stored->frozen_folder, rk_disk_done_name(part).text, 0);
    }
    return status;
}

static reknit_status read_listed(const rk_stored_checkpoint *stored, const rk_disk_file *listed,
                                 rk_disk_depth depth, const rk_disk_reader *reader,
                                 rk_error *error) {
    rk_disk_input input;
    rk_disk_header header;
    reknit_status status = open_listed(stored, listed, &input, &header, error);
    if (status == REKNIT_OK && depth == RK_DISK_EVERY_BYTE) {
        status = rk_disk_get_payload(&input, &header, reader, error);
    }
    rk_disk_input_close(&input);
    return note_outcome(stored, listed->part, status);
}

static reknit_status open_folder(rk_stored_checkpoint *stored, int root, const rk_saved_id *id,
                                 rk_error *error) {
    stored->frozen_folder = -1;
    stored->folder = rk_disk_open_folder(root, rk_disk_folder_name(id));
    return stored->folder < 0 ? RK_FAIL_ERRNO(error, "cannot open it") : REKNIT_OK;
}

static reknit_status open_common(rk_stored_checkpoint *stored, int root, const rk_saved_id *id,
                                 rk_error *error) {
    RK_TRY(rk_disk_peek(stored->folder, id, (rk_disk_part){0}, &stored->common, error));
    if (rk_image_frozen_length(&stored->common.image) == 0) {
        return REKNIT_OK;
    }
    rk_disk_name name = rk_disk_frozen_folder_name(&stored->common.image);
    stored->frozen_folder = rk_disk_open_folder(root, name);
    if (stored->frozen_folder >= 0) {
        return REKNIT_OK;
    }
    return errno == ENOENT || errno == ESTALE
               ? RK_FAIL(error, RK_DISK_DAMAGED, "../%s, with its frozen tensors, is missing",
                         name.text)
               : RK_FAIL_ERRNO(error, "cannot open ../%s", name.text);
}

static bool lists_the_right_files(const rk_stored_checkpoint *stored) {
    const rk_disk_manifest *listed = &stored->manifest;
    rk_disk_manifest expected;
    rk_disk_expect_files(&stored->common, rk_disk_listed_frozen_shares(listed), &expected);
    bool same = listed->count == expected.count &&
                strcmp(listed->frozen_folder.text, expected.frozen_folder.text) == 0;
    for (uint32_t i = 0; same && i < listed->count; i++) {
        same = rk_disk_same_part(listed->files[i].part, expected.files[i].part);
    }
    return same;
}

reknit_status rk_stored_open(rk_stored_checkpoint *stored, int root, const rk_saved_id *id,
                             rk_error *error) {
    RK_TRY(open_folder(stored, root, id, error));
    RK_TRY(rk_disk_get_manifest(stored->folder, id, &stored->manifest, error));
    RK_TRY(open_common(stored, root, id, error));
    RK_TRY(check_listed(&stored->common.file, &stored->manifest.files[0], error));
    if (!lists_the_right_files(stored)) {
        return RK_FAIL(error, RK_DISK_DAMAGED, RK_DISK_MANIFEST " lists the wrong files");
    }
    return REKNIT_OK;
}

reknit_status rk_stored_open_uncommitted(rk_stored_checkpoint *stored, int root,
                                         const rk_saved_id *id, rk_error *error) {
    RK_TRY(open_folder(stored, root, id, error));
    RK_TRY(open_common(stored, root, id, error));
    uint32_t frozen_shares = rk_disk_frozen_shares(stored->frozen_folder);
    rk_disk_expect_files(&stored->common, frozen_shares, &stored->manifest);
    for (uint32_t i = 1; i < stored->manifest.count; i++) {
        rk_disk_file *file = &stored->manifest.files[i];
        rk_disk_input input;
        rk_disk_header header;
        reknit_status status = open_part(stored, file->part, &input, &header, error);
        rk_disk_input_close(&input);
        RK_TRY(note_outcome(stored, file->part, status));
        *file = header.file;
    }
    return REKNIT_OK;
}

reknit_status rk_stored_write_manifest(const rk_stored_checkpoint *stored, rk_error *error) {
    rk_buffer text = {0};
    rk_disk_put_manifest(&text, &stored->common, &stored->manifest);
    int failure = rk_disk_put_file(stored->folder, RK_DISK_MANIFEST, &text);
    rk_buffer_free(&text);
    errno = failure;
    return failure == 0 || failure == EEXIST
               ? REKNIT_OK
               : RK_FAIL_ERRNO(error, "cannot write " RK_DISK_MANIFEST);
}

void rk_stored_close(rk_stored_checkpoint *stored) {
    rk_disk_close(stored->folder);
    rk_disk_close(stored->frozen_folder);
}

reknit_status rk_stored_verify(const rk_stored_checkpoint *stored, rk_disk_depth depth,
                               rk_error *error) {
    for (uint32_t i = 0; i < stored->manifest.count; i++) {
        RK_TRY(read_listed(stored, &stored->manifest.files[i], depth, NULL, error));
    }
    return REKNIT_OK;
}

static reknit_status open_by_path(rk_stored_checkpoint *stored, const char *directory,
                                  const rk_saved_id *id, rk_error *error) {
    int root = rk_disk_open_directory(directory);
    if (root < 0) {
        stored->folder = stored->frozen_folder = -1;
        return RK_FAIL_ERRNO(error, "cannot open it");
    }
    reknit_status status = rk_stored_open(stored, root, id, error);
    close(root);
    return status == RK_DISK_TOO_NEW ? REKNIT_FAILED : status;
}

reknit_status rk_disk_read(const char *directory, const rk_saved_id *id, const rk_slot_set *slots,
                           const rk_disk_reader *reader, rk_error *error) {
    rk_stored_checkpoint stored;
    reknit_status status = open_by_path(&stored, directory, id, error);
    for (uint32_t i = 0; status == REKNIT_OK && i < stored.manifest.count; i++) {
        const rk_disk_file *file = &stored.manifest.files[i];
        if (file->part.kind == RK_PART_COMMON ||
            (file->part.kind == RK_PART_SLOT && rk_slot_set_has(slots, file->part.index))) {
            status = read_listed(&stored, file, RK_DISK_EVERY_BYTE, reader, error);
        }
    }
    rk_stored_close(&stored);
    return rk_disk_prefix_error(status, directory, id, error);
}

reknit_status rk_disk_read_workers(const char *directory, const rk_saved_id *id, uint32_t *workers,
                                   rk_error *error) {
    rk_stored_checkpoint stored;
    reknit_status status = open_by_path(&stored, directory, id, error);
    *workers = status == REKNIT_OK ? stored.common.workers : 0;
    rk_stored_close(&stored);
    return rk_disk_prefix_error(status, directory, id, error);
}

bool rk_disk_read_finished(const char *directory, const rk_saved_id *id, uint64_t *calls) {
    int root = rk_disk_open_directory(directory);
    int folder = rk_disk_open_folder(root, rk_disk_folder_name(id));
    char text[24] = "";
    rk_disk_input input;
    rk_error ignored;
    bool found =
        rk_disk_input_open(&input, folder, RK_DISK_FINISHED, &ignored) == REKNIT_OK &&
        rk_disk_input_get(&input, text, RK_MIN(input.size, sizeof text - 1), &ignored) == REKNIT_OK;
    *calls = strtoull(text, NULL, 10);
    rk_disk_input_close(&input);
    rk_disk_close(folder);
    rk_disk_close(root);
    return found;
}

struct rk_disk_image {
    char *directory;
    rk_stored_checkpoint stored;
    const rk_disk_file *share; /* the one that `input` has open, or NULL */
    rk_disk_range range;       /* and what it holds */
    rk_disk_input input;
};

reknit_status rk_disk_image_open(const char *directory, const rk_saved_id *id,
                                 rk_image_layout *layout, rk_disk_image **image, rk_error *error) {
    rk_disk_image *self = rk_allocate(1, sizeof *self);
    self->directory = rk_duplicate(directory);
    reknit_status status = open_by_path(&self->stored, directory, id, error);
    *layout = status == REKNIT_OK ? self->stored.common.image : (rk_image_layout){0};
    *image = layout->length > 0 ? self : NULL;
    if (!*image) {
        rk_disk_image_close(self);
    }
    return rk_disk_prefix_error(status, directory, id, error);
}

static void close_share(rk_disk_image *image) {
    if (image->share) {
        rk_disk_input_close(&image->input);
    }
    image->share = NULL;
    image->range = (rk_disk_range){0};
}

static bool holds(rk_disk_range range, uint64_t offset) {
    return offset >= range.offset && offset - range.offset < range.length;
}

static reknit_status open_share_with(rk_disk_image *image, uint64_t offset, rk_error *error) {
    const rk_stored_checkpoint *stored = &image->stored;
    close_share(image);
    const rk_disk_file *file = stored->manifest.files;
    while (file->part.shares == 0 ||
           !holds(rk_disk_share_range(&stored->common.image, file->part), offset)) {
        file++;
    }
    image->share = file;
    rk_disk_header header;
    RK_TRY(open_listed(stored, file, &image->input, &header, error));
    image->range = rk_disk_share_range(&stored->common.image, file->part);
    return REKNIT_OK;
}

static reknit_status read_range(rk_disk_image *image, uint64_t offset, uint64_t length,
                                uint8_t *place, rk_error *error) {
    uint64_t end = image->stored.common.image.length;
    if (offset > end || length > end - offset) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "%" PRIu64 " bytes at %" PRIu64 " lie outside its image of %" PRIu64, length,
                       offset, end);
    }
    for (uint64_t done = 0; done < length;) {
        if (!holds(image->range, offset + done)) {
            RK_TRY(open_share_with(image, offset + done, error));
        }
        rk_disk_input_seek(&image->input, offset + done - image->range.offset);
        uint64_t count = RK_MIN(length - done, image->input.left);
        RK_TRY(rk_disk_input_get(&image->input, place + done, count, error));
        done += count;
    }
    return REKNIT_OK;
}

reknit_status rk_disk_image_read(rk_disk_image *image, uint64_t offset, uint64_t length,
                                 uint8_t *place, rk_error *error) {
    return rk_disk_prefix_error(read_range(image, offset, length, place, error), image->directory,
                                &image->stored.common.id, error);
}

void rk_disk_image_close(rk_disk_image *image) {
    if (image) {
        close_share(image);
        rk_stored_close(&image->stored);
        free(image->directory);
        free(image);
    }
}
