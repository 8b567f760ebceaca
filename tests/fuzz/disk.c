/* The files of checkpoint-dir. Their checksums are made to hold, so that inputs get past them. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "disk/manifest.h"
#include "fuzz.h"

/* From docs/internals/checkpoint-format.md. */
enum {
    FORMAT_AT = 8,
    SLOT_AT = 12,
    PAYLOAD_LENGTH_AT = 48,
    PAYLOAD_CHECKSUM_AT = 56,
    FACTS_LENGTH_AT = 64,
    FACTS_AT = 68,
    ENDING_SIZE = 35
};

/* That of the seeds. */
static const rk_saved_id ID = {.generation = 1, .position = 70, .epoch = 5, .step = 7};

/* The file lies in memory, and the manifest's name is a link to it. */
static void store(const rk_buffer *contents) {
    static int file;
    if (!file) {
        char path[32];
        file = memfd_create("checkpoint", 0);
        snprintf(path, sizeof path, "/proc/self/fd/%d", file);
        unlink(RK_DISK_MANIFEST);
        RK_ASSERT(file > 0 && symlink(path, RK_DISK_MANIFEST) == 0);
    }
    RK_ASSERT(ftruncate(file, (off_t)contents->length) == 0);
    RK_ASSERT(pwrite(file, contents->data, contents->length, 0) == (ssize_t)contents->length);
}

static uint32_t u32_at(const rk_buffer *file, size_t at) {
    rk_reader reader = rk_reader_of(file->data + at, 4);
    return rk_get_u32(&reader);
}

static void set_u64(rk_buffer *file, size_t at, uint64_t value) {
    memcpy(file->data + at, &value, sizeof value);
}

static void mend_checksums(rk_buffer *file) {
    size_t checksum_at = FACTS_AT + (size_t)u32_at(file, FACTS_LENGTH_AT);
    size_t payload_at = checksum_at + sizeof(uint64_t);
    if (payload_at > file->length) {
        return;
    }
    size_t length = file->length - payload_at;
    bool has_block = u32_at(file, FORMAT_AT) > 1 && length > sizeof(uint64_t);
    length -= has_block ? sizeof(uint64_t) : 0;
    set_u64(file, PAYLOAD_LENGTH_AT, length);
    set_u64(file, PAYLOAD_CHECKSUM_AT, XXH3_64bits(file->data + payload_at, length));
    uint64_t checksum = XXH3_64bits(file->data, checksum_at);
    set_u64(file, checksum_at, checksum);
    if (has_block) {
        set_u64(file, payload_at + length,
                rk_disk_block_checksum(file->data + payload_at, length, checksum, 0));
    }
}

/* The part that the file says it is, if a part has that name. */
static rk_disk_part claimed_part(const rk_buffer *file) {
    uint32_t index = u32_at(file, SLOT_AT);
    rk_disk_part part = {index == UINT32_MAX ? RK_PART_COMMON : RK_PART_SLOT, index, 0};
    if (u32_at(file, FORMAT_AT) > 1 && file->length >= FACTS_AT + 8) {
        part = (rk_disk_part){u32_at(file, FACTS_AT) % 4, index, u32_at(file, FACTS_AT + 4)};
    }
    return rk_disk_parse_part_name(rk_disk_part_name(part).text, &part) ? part : (rk_disk_part){0};
}

typedef struct {
    rk_disk_header header;
    uint64_t asked;
    uint8_t *place;
} reading;

/* No file can ask for more memory than it has bytes. */
static reknit_status give(reading *self, uint64_t length, uint8_t **place) {
    RK_ASSERT(length <= self->header.payload_length - self->asked);
    self->asked += length;
    free(self->place);
    *place = self->place = rk_allocate(length, 1);
    return REKNIT_OK;
}

static reknit_status on_entry(void *context, const rk_saved_entry *entry, uint8_t **place,
                              rk_error *error) {
    const rk_disk_header *header = &((reading *)context)->header;
    rk_saved_common common = {.workers = header->workers,
                              .environment = header->environment,
                              .local_owners = header->local_owners,
                              .setup = entry,
                              .setup_count = 1};
    RK_ASSERT(rk_disk_check_common(&common, error) == REKNIT_OK); /* it could be written again */
    return give(context, entry->result.length, place);
}

static reknit_status on_shared(void *context, const rk_slot_set *owners, uint64_t length,
                               uint8_t **place, rk_error *error) {
    (void)owners, (void)error;
    return give(context, length, place);
}

static reknit_status on_local(void *context, uint32_t slot, uint64_t length, uint8_t **place,
                              rk_error *error) {
    (void)slot, (void)error;
    return give(context, length, place);
}

static bool reads(const rk_buffer *file, rk_disk_part part) {
    store(file);
    reading self = {0};
    rk_disk_reader reader = {&self, on_entry, on_shared, on_local};
    rk_disk_input input;
    rk_error error;
    RK_ASSERT(rk_disk_input_open(&input, AT_FDCWD, RK_DISK_MANIFEST, &error) == REKNIT_OK);
    reknit_status status = rk_disk_get_header(&input, &ID, part, &self.header, &error);
    if (status == REKNIT_OK) {
        status = rk_disk_get_payload(&input, &self.header, &reader, &error);
    }
    RK_ASSERT(status == REKNIT_OK ? input.left == 0 : status == RK_DISK_DAMAGED);
    rk_disk_input_close(&input);
    free(self.place);
    return status == REKNIT_OK;
}

/* A file that reads no longer does with one bit changed. */
void fuzz_checkpoint(const uint8_t *bytes, size_t length) {
    rk_buffer file = {0};
    rk_put_bytes(&file, bytes, length);
    rk_disk_part part = {0};
    if (length >= FACTS_AT) {
        mend_checksums(&file);
        part = claimed_part(&file);
    }
    if (reads(&file, part)) {
        RK_ASSERT(length >= FACTS_AT);
        uint64_t bit = XXH3_64bits(bytes, length) % (8 * length);
        file.data[bit / 8] ^= (uint8_t)(1 << bit % 8);
        RK_ASSERT(!reads(&file, part));
    }
    rk_buffer_free(&file);
}

/* Empty if the manifest is refused. */
static rk_buffer rewritten(const rk_buffer *text) {
    static rk_disk_manifest manifest;
    rk_buffer again = {0};
    rk_error error;
    store(text);
    reknit_status status = rk_disk_get_manifest(AT_FDCWD, &ID, &manifest, &error);
    if (status != REKNIT_OK) {
        RK_ASSERT(status == RK_DISK_DAMAGED || status == RK_DISK_TOO_NEW);
        return again;
    }
    RK_ASSERT(manifest.files[0].part.kind == RK_PART_COMMON);
    for (uint32_t i = 1; i < manifest.count; i++) {
        RK_ASSERT(manifest.files[i].part.index < RK_MAX_WORKERS);
    }
    rk_disk_put_manifest(&again, &(rk_disk_header){.id = ID, .workers = RK_MAX_WORKERS}, &manifest);
    return again;
}

/* A manifest that is accepted says the same when it is written again. */
void fuzz_manifest(const uint8_t *bytes, size_t length) {
    rk_buffer text = {0};
    rk_put_bytes(&text, bytes, length - RK_MIN(length, ENDING_SIZE));
    rk_put_format(&text, "  \"checksum\": \"%016" PRIx64 "\"\n}\n",
                  (uint64_t)XXH3_64bits(text.data, text.length));
    rk_buffer once = rewritten(&text);
    rk_buffer twice = rewritten(&once);
    assert_same(&once, &twice);
    rk_buffer_free(&text);
}
