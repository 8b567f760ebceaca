/* Reads one checkpoint, checking each file against the manifest. */
#include "disk/manifest.h"

typedef struct {
    int folder;
    const rk_saved_id *id;
    rk_disk_depth depth;
    const rk_slot_set *slots;     /* NULL for all */
    const rk_disk_reader *reader; /* NULL to check only */
} reading;

static reknit_status read_open_part(const reading *task, rk_disk_input *input,
                                    const rk_disk_part *listed, rk_disk_header *header,
                                    rk_error *error) {
    RK_TRY(rk_disk_get_header(input, task->id, listed->slot, header, error));
    if (header->part.size != listed->size || header->part.checksum != listed->checksum) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s is not the file that the manifest lists",
                       input->name.text);
    }
    return task->depth == RK_DISK_HEADERS ? REKNIT_OK
                                          : rk_disk_get_payload(input, header, task->reader, error);
}

static reknit_status read_part(const reading *task, const rk_disk_part *listed,
                               rk_disk_header *header, rk_error *error) {
    rk_disk_input input;
    reknit_status status =
        rk_disk_input_open(&input, task->folder, rk_disk_part_name(listed->slot).text, error);
    if (status == REKNIT_OK) {
        status = read_open_part(task, &input, listed, header, error);
    }
    rk_disk_input_close(&input);
    return status;
}

static bool lists_exactly(const rk_disk_manifest *manifest, const rk_slot_set *owners) {
    rk_slot_set listed = {0};
    for (uint32_t i = 1; i < manifest->count; i++) {
        rk_slot_set_add(&listed, manifest->parts[i].slot);
    }
    return rk_slot_set_equal(&listed, owners) && rk_slot_set_count(owners) + 1 == manifest->count;
}

static reknit_status read_parts(const reading *task, const rk_disk_manifest *manifest,
                                rk_disk_header *common, rk_error *error) {
    RK_TRY(read_part(task, &manifest->parts[0], common, error));
    if (!lists_exactly(manifest, &common->local_owners)) {
        return RK_FAIL(error, RK_DISK_DAMAGED, RK_DISK_MANIFEST " lists the wrong slots");
    }
    for (uint32_t i = 1; i < manifest->count; i++) {
        if (!task->slots || rk_slot_set_has(task->slots, manifest->parts[i].slot)) {
            rk_disk_header local;
            RK_TRY(read_part(task, &manifest->parts[i], &local, error));
        }
    }
    return REKNIT_OK;
}

reknit_status rk_disk_verify(int folder, const rk_saved_id *id, rk_disk_depth depth,
                             rk_disk_header *common, rk_error *error) {
    rk_disk_manifest manifest;
    RK_TRY(rk_disk_get_manifest(folder, id, &manifest, error));
    return read_parts(&(reading){.folder = folder, .id = id, .depth = depth}, &manifest, common,
                      error);
}

static reknit_status deliver(const reading *task, rk_error *error) {
    rk_disk_manifest manifest;
    reknit_status status = rk_disk_get_manifest(task->folder, task->id, &manifest, error);
    if (status != REKNIT_OK) {
        return status == RK_DISK_TOO_NEW ? REKNIT_FAILED : status;
    }
    rk_disk_header common;
    return read_parts(task, &manifest, &common, error);
}

reknit_status rk_disk_read(const char *directory, const rk_saved_id *id, const rk_slot_set *slots,
                           const rk_disk_reader *reader, rk_error *error) {
    int root = rk_disk_open_directory(directory);
    int folder = root < 0 ? -1 : rk_disk_open_folder(root, id);
    reknit_status status;
    if (folder < 0) {
        status = RK_FAIL_ERRNO(error, "cannot open it");
    } else {
        status = deliver(&(reading){folder, id, RK_DISK_EVERY_BYTE, slots, reader}, error);
    }
    rk_disk_close(folder);
    rk_disk_close(root);
    return rk_disk_prefix_error(status, directory, id, error);
}
