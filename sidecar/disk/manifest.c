#include "disk/manifest.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"

/* The last two lines, which every later format keeps. */
#define ENDING "  \"checksum\": \"%016" PRIx64 "\"\n}\n"

enum {
    ENDING_SIZE = 35,
    MAX_MANIFEST_SIZE = 16 << 20
};

/* Printed by hand, because cJSON rounds integers beyond 2^53. */
void rk_disk_put_manifest(rk_buffer *text, const rk_disk_header *common,
                          const rk_disk_manifest *manifest) {
    const rk_saved_id *id = &common->id;
    rk_put_format(text,
                  "{\n  \"format\": %d,\n  \"checkpoint\": \"%s\",\n  \"job\": \"%016" PRIx64
                  "\",\n  \"generation\": %" PRIu64 ",\n  \"position\": %" PRIu64
                  ",\n  \"epoch\": %" PRIu64 ",\n  \"step\": %" PRIu64 ",\n  \"workers\": %" PRIu32
                  ",\n",
                  RK_DISK_FORMAT, rk_disk_folder_name(id).text, common->job, id->generation,
                  id->position, id->epoch, id->step, common->workers);
    if (manifest->frozen_folder.text[0]) {
        rk_put_format(text, "  \"frozen\": \"%s\",\n", manifest->frozen_folder.text);
    }
    rk_put_format(text, "  \"files\": [\n");
    for (uint32_t i = 0; i < manifest->count; i++) {
        const rk_disk_file *file = &manifest->files[i];
        rk_put_format(text,
                      "    {\"name\": \"%s\", \"size\": %" PRIu64 ", \"checksum\": \"%016" PRIx64
                      "\"}%s\n",
                      rk_disk_part_name(file->part).text, file->size, file->checksum,
                      i + 1 < manifest->count ? "," : "");
    }
    rk_put_format(text, "  ],\n");
    rk_put_format(text, ENDING, (uint64_t)XXH3_64bits(text->data, text->length));
}

static void expect_shares(rk_disk_manifest *manifest, rk_part_kind kind, uint32_t shares) {
    for (uint32_t share = 0; share < shares; share++) {
        manifest->files[manifest->count++] = (rk_disk_file){.part = {kind, share, shares}};
    }
}

void rk_disk_expect_files(const rk_disk_header *common, uint32_t frozen_shares,
                          rk_disk_manifest *manifest) {
    manifest->files[0] = common->file;
    manifest->count = 1;
    for (uint32_t slot = 0; slot < common->workers; slot++) {
        if (rk_slot_set_has(&common->local_owners, slot)) {
            manifest->files[manifest->count++] = (rk_disk_file){.part = {RK_PART_SLOT, slot, 0}};
        }
    }
    expect_shares(manifest, RK_PART_IMAGE, common->image_shares);
    manifest->frozen_folder = (rk_disk_name){""};
    if (rk_image_frozen_length(&common->image) > 0) {
        manifest->frozen_folder = rk_disk_frozen_folder_name(&common->image);
        expect_shares(manifest, RK_PART_FROZEN, RK_MAX(frozen_shares, 1));
    }
}

uint32_t rk_disk_listed_frozen_shares(const rk_disk_manifest *manifest) {
    const rk_disk_part *last = &manifest->files[manifest->count - 1].part;
    return last->kind == RK_PART_FROZEN ? last->shares : 0;
}

static bool checksum_holds(const char *text, size_t length) {
    if (length < ENDING_SIZE) {
        return false;
    }
    size_t covered = length - ENDING_SIZE;
    char ending[ENDING_SIZE + 1] = "";
    rk_text_append(ending, sizeof ending, ENDING, (uint64_t)XXH3_64bits(text, covered));
    return memcmp(text + covered, ending, ENDING_SIZE) == 0;
}

static bool parse_files(const cJSON *files, rk_disk_manifest *manifest) {
    manifest->count = 0;
    const cJSON *file;
    cJSON_ArrayForEach(file, files) {
        rk_disk_part part;
        int64_t size = rk_json_integer(file, "size", 0);
        if (size < 0 || manifest->count == RK_COUNT(manifest->files) ||
            !rk_disk_parse_part_name(rk_json_text(file, "name"), &part) ||
            (manifest->count == 0) != (part.kind == RK_PART_COMMON)) {
            return false;
        }
        manifest->files[manifest->count++] =
            (rk_disk_file){.part = part,
                           .size = (uint64_t)size,
                           .checksum = strtoull(rk_json_text(file, "checksum"), NULL, 16)};
    }
    return manifest->count > 0;
}

static reknit_status parse(const cJSON *json, const rk_saved_id *id, rk_disk_manifest *manifest,
                           rk_error *error) {
    int64_t format = rk_json_integer(json, "format", 0);
    if (format > RK_DISK_FORMAT) {
        return RK_FAIL(error, RK_DISK_TOO_NEW,
                       "it has format %" PRId64
                       ", from a later release of Reknit; this one reads up to format %d",
                       format, RK_DISK_FORMAT);
    }
    const char *frozen = rk_json_text(json, "frozen");
    if (format < 1 || !parse_files(rk_json_member(json, "files"), manifest) ||
        (frozen[0] && !rk_disk_is_frozen_folder(frozen))) {
        return RK_FAIL(error, RK_DISK_DAMAGED, RK_DISK_MANIFEST " is malformed");
    }
    rk_text_copy(manifest->frozen_folder.text, sizeof manifest->frozen_folder.text, frozen);
    const char *owner = rk_json_text(json, "checkpoint");
    if (strcmp(owner, rk_disk_folder_name(id).text) != 0) {
        return RK_FAIL(error, RK_DISK_DAMAGED,
                       RK_DISK_MANIFEST " is misplaced: it was written for %.104s", owner);
    }
    return REKNIT_OK;
}

static reknit_status read_manifest(rk_disk_input *input, const rk_saved_id *id,
                                   rk_disk_manifest *manifest, rk_error *error) {
    if (input->size > MAX_MANIFEST_SIZE) {
        return RK_FAIL(error, RK_DISK_DAMAGED, RK_DISK_MANIFEST " is over %s",
                       rk_text_bytes(MAX_MANIFEST_SIZE).text);
    }
    char *text = rk_allocate(input->size + 1, 1);
    reknit_status status = rk_disk_input_get(input, text, input->size, error);
    if (status == REKNIT_OK && !checksum_holds(text, input->size)) {
        status = RK_FAIL(error, RK_DISK_DAMAGED, RK_DISK_MANIFEST " fails its checksum");
    }
    if (status == REKNIT_OK) {
        cJSON *json = rk_json_parse(text, input->size);
        status = parse(json, id, manifest, error);
        cJSON_Delete(json);
    }
    free(text);
    return status;
}

reknit_status rk_disk_get_manifest(int folder, const rk_saved_id *id, rk_disk_manifest *manifest,
                                   rk_error *error) {
    rk_disk_input input;
    reknit_status status = rk_disk_input_open(&input, folder, RK_DISK_MANIFEST, error);
    if (status == REKNIT_OK) {
        status = read_manifest(&input, id, manifest, error);
    }
    rk_disk_input_close(&input);
    return status;
}
