#include "disk/format.h"

#include <inttypes.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "results are stored as they are");

static const uint8_t magic[8] = {'R', 'E', 'K', 'N', 'I', 'T', 'C', 'P'};

/* A kind's stored code is its place here. Types and operators are stored as in reknit.h. */
static const rk_call_kind stored_kinds[] = {
    RK_CALL_ALLREDUCE, RK_CALL_BROADCAST, RK_CALL_ALLGATHER,  RK_CALL_ALLGATHERV,
    RK_CALL_BARRIER,   RK_CALL_LOAD,      RK_CALL_CHECKPOINT, RK_CALL_FINALIZE,
    RK_CALL_SEND,      RK_CALL_RECV,      RK_CALL_REDUCE,     RK_CALL_REDUCE_SCATTER,
    RK_CALL_ALLTOALL,  RK_CALL_ALLTOALLV, RK_CALL_GATHER,     RK_CALL_GATHERV,
    RK_CALL_SCATTER,
};

/* In the place of a slot. */
#define COMMON_INDEX UINT32_MAX

enum {
    FIXED_HEADER_SIZE = 68,
    MAX_SET_SIZE = 4 + RK_MAX_WORKERS / 8,
    MAX_FACTS_SIZE = 32 + 4 + MAX_SET_SIZE + 4 + RK_ENVIRONMENT_SIZE,
    MAX_DESCRIPTION_SIZE = 23 + 4 + RK_KEY_LABEL_SIZE + MAX_SET_SIZE + 8
};

static reknit_status damaged(const rk_disk_input *input, const char *how, rk_error *error) {
    return RK_FAIL(error, RK_DISK_DAMAGED, "%s %s", input->name.text, how);
}

/* The highest slot plus one. */
static uint32_t span(const rk_slot_set *set) {
    for (uint32_t bytes = sizeof set->bits; bytes > 0; bytes--) {
        if (set->bits[bytes - 1]) {
            return (bytes - 1) * 8 + 32 - (uint32_t)__builtin_clz(set->bits[bytes - 1]);
        }
    }
    return 0;
}

static void put_set(rk_buffer *buffer, const rk_slot_set *set) {
    uint32_t slots = span(set);
    rk_put_u32(buffer, slots);
    for (uint32_t first = 0; first < slots; first += 8) {
        unsigned byte = 0;
        for (uint32_t bit = 0; bit < 8; bit++) {
            byte |= (unsigned)rk_slot_set_has(set, first + bit) << bit;
        }
        rk_put_u8(buffer, (uint8_t)byte);
    }
}

static void get_set(rk_reader *reader, uint32_t workers, rk_slot_set *set) {
    *set = (rk_slot_set){0};
    uint32_t slots = rk_get_below(reader, workers + 1);
    uint8_t byte = 0;
    for (uint32_t slot = 0; slot < slots; slot++) {
        if (slot % 8 == 0) {
            byte = rk_get_u8(reader);
        }
        if ((byte >> (slot % 8)) & 1) {
            rk_slot_set_add(set, slot);
        }
    }
}

static reknit_status get_u64(rk_disk_input *input, uint64_t *value, rk_error *error) {
    uint8_t bytes[8];
    RK_TRY(rk_disk_input_get(input, bytes, sizeof bytes, error));
    rk_reader reader = rk_reader_of(bytes, sizeof bytes);
    *value = rk_get_u64(&reader);
    return REKNIT_OK;
}

rk_disk_range rk_disk_share_range(const rk_image_layout *layout, rk_disk_part part) {
    bool frozen = part.kind == RK_PART_FROZEN;
    uint64_t length = frozen ? rk_image_frozen_length(layout) : layout->frozen_offset;
    uint64_t blocks = length / RK_DISK_BLOCK + (length % RK_DISK_BLOCK != 0);
    uint64_t start = blocks * part.index / part.shares * RK_DISK_BLOCK;
    uint64_t end = part.index + 1 == part.shares
                       ? length
                       : blocks * (part.index + 1) / part.shares * RK_DISK_BLOCK;
    return (rk_disk_range){(frozen ? layout->frozen_offset : 0) + start, end - start};
}

void rk_disk_put_header(rk_buffer *buffer, rk_disk_header *header) {
    const rk_disk_part *part = &header->file.part;
    bool common = part->kind == RK_PART_COMMON;
    rk_buffer facts = {0};
    rk_put_u32(&facts, part->kind);
    rk_put_u32(&facts, common ? header->image_shares : part->shares);
    rk_put_u64(&facts, header->image.length);
    rk_put_u64(&facts, header->image.frozen_offset);
    rk_put_u64(&facts, header->image.frozen_hash);
    if (common) {
        rk_put_u32(&facts, header->workers);
        put_set(&facts, &header->local_owners);
        rk_put_string(&facts, header->environment);
    }
    rk_put_bytes(buffer, magic, sizeof magic);
    rk_put_u32(buffer, RK_DISK_FORMAT);
    rk_put_u32(buffer, common ? COMMON_INDEX : part->index);
    rk_put_u64(buffer, header->id.generation);
    rk_put_u64(buffer, header->id.position);
    rk_put_u64(buffer, header->id.epoch);
    rk_put_u64(buffer, header->id.step);
    rk_put_u64(buffer, header->payload_length);
    rk_put_u64(buffer, header->job);
    rk_put_u32(buffer, (uint32_t)facts.length);
    rk_put_bytes(buffer, facts.data, facts.length);
    header->file.checksum = XXH3_64bits(buffer->data, buffer->length);
    rk_put_u64(buffer, header->file.checksum);
    rk_buffer_free(&facts);
}

static bool parse_facts(rk_reader *reader, rk_disk_header *header) {
    rk_disk_part *part = &header->file.part;
    part->kind = part->index == COMMON_INDEX ? RK_PART_COMMON : RK_PART_SLOT;
    if (header->format > 1) {
        part->kind = rk_get_below(reader, RK_PART_FROZEN + 1);
        header->image_shares = rk_get_below(reader, RK_MAX_WORKERS + 1);
        header->image.length = rk_get_u64(reader);
        header->image.frozen_offset = rk_get_u64(reader);
        header->image.frozen_hash = rk_get_u64(reader);
    }
    if (part->kind == RK_PART_COMMON) {
        part->index = 0;
        header->workers = rk_get_below(reader, RK_MAX_WORKERS + 1);
        get_set(reader, header->workers, &header->local_owners);
        rk_get_string(reader, header->environment, sizeof header->environment);
    } else {
        part->shares = header->image_shares;
    }
    return rk_reader_done(reader) && header->image.frozen_offset <= header->image.length &&
           (header->image.length > 0) == (header->image_shares > 0);
}

/* Reads the rest of a header, and checks the checksum of all of it. */
static reknit_status get_facts(rk_disk_input *input, uint32_t length, rk_disk_header *header,
                               rk_error *error) {
    uint8_t facts[MAX_FACTS_SIZE];
    if (length > sizeof facts) {
        return damaged(input, "has a damaged header", error);
    }
    RK_TRY(rk_disk_input_get(input, facts, length, error));
    uint64_t checksum = rk_disk_input_checksum(input);
    RK_TRY(get_u64(input, &header->file.checksum, error));
    /* The payload's checksum starts here. */
    rk_disk_input_checksum(input);
    rk_reader reader = rk_reader_of(facts, length);
    if (checksum != header->file.checksum || !parse_facts(&reader, header)) {
        return damaged(input, "has a damaged header", error);
    }
    return REKNIT_OK;
}

static reknit_status check_size(const rk_disk_input *input, const rk_disk_header *header,
                                rk_error *error) {
    uint64_t length = header->payload_length;
    uint64_t expected = header->format == 1 ? length : rk_disk_blocks_size(length);
    if (length > input->left || expected != input->left) {
        return RK_FAIL(error, RK_DISK_DAMAGED,
                       "%s has %" PRIu64 " bytes after its header, and should have %" PRIu64,
                       input->name.text, input->left, expected);
    }
    const rk_disk_part *part = &header->file.part;
    if (part->shares > 0 && length != rk_disk_share_range(&header->image, *part).length) {
        return damaged(input, "has a damaged header", error);
    }
    return REKNIT_OK;
}

reknit_status rk_disk_get_header(rk_disk_input *input, const rk_saved_id *id, rk_disk_part part,
                                 rk_disk_header *header, rk_error *error) {
    uint8_t fixed[FIXED_HEADER_SIZE];
    RK_TRY(rk_disk_input_get(input, fixed, sizeof fixed, error));
    rk_reader reader = rk_reader_of(fixed, sizeof fixed);
    uint8_t start[sizeof magic];
    rk_get_bytes(&reader, start, sizeof start);
    *header = (rk_disk_header){.format = rk_get_u32(&reader), .file.size = input->size};
    if (memcmp(start, magic, sizeof magic) != 0 || header->format < 1 ||
        header->format > RK_DISK_FORMAT) {
        return damaged(input, "does not start as a checkpoint file does", error);
    }
    header->file.part.index = rk_get_u32(&reader);
    header->id.generation = rk_get_u64(&reader);
    header->id.position = rk_get_u64(&reader);
    header->id.epoch = rk_get_u64(&reader);
    header->id.step = rk_get_u64(&reader);
    header->payload_length = rk_get_u64(&reader);
    *(header->format == 1 ? &header->payload_checksum : &header->job) = rk_get_u64(&reader);
    RK_TRY(get_facts(input, rk_get_u32(&reader), header, error));
    if (!rk_disk_same_part(header->file.part, part) ||
        (part.kind != RK_PART_FROZEN && rk_disk_compare(&header->id, id) != 0)) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s is misplaced: it was written as %s/%s",
                       input->name.text, rk_disk_folder_name(&header->id).text,
                       rk_disk_part_name(header->file.part).text);
    }
    RK_TRY(check_size(input, header, error));
    if (header->format > 1) {
        rk_disk_input_start_blocks(input, header->payload_length, header->file.checksum);
    }
    return REKNIT_OK;
}

reknit_status rk_disk_peek(int folder, const rk_saved_id *id, rk_disk_part part,
                           rk_disk_header *header, rk_error *error) {
    rk_disk_input input;
    reknit_status status = rk_disk_input_open(&input, folder, rk_disk_part_name(part).text, error);
    if (status == REKNIT_OK) {
        status = rk_disk_get_header(&input, id, part, header, error);
    }
    rk_disk_input_close(&input);
    return status;
}

/* RK_COUNT(stored_kinds) for a kind that has none. */
static uint8_t kind_code(unsigned kind) {
    uint8_t code = 0;
    while (code < RK_COUNT(stored_kinds) && stored_kinds[code] != kind) {
        code++;
    }
    return code;
}

static bool is_storable(const rk_signature *signature) {
    return kind_code(signature->kind) < RK_COUNT(stored_kinds) &&
           signature->type <= REKNIT_FLOAT64 && signature->op <= REKNIT_XOR;
}

reknit_status rk_disk_check_common(const rk_saved_common *common, rk_error *error) {
    if (common->workers == 0 || common->workers > RK_MAX_WORKERS ||
        span(&common->local_owners) > common->workers) {
        return RK_FAIL(error, REKNIT_INVALID, "its slots do not fit a job of %" PRIu32 " workers",
                       common->workers);
    }
    if (strlen(common->environment) >= RK_ENVIRONMENT_SIZE) {
        return RK_FAIL(error, REKNIT_INVALID, "its environment is over %d bytes",
                       RK_ENVIRONMENT_SIZE - 1);
    }
    for (size_t i = 0; i < common->setup_count; i++) {
        const rk_saved_entry *entry = &common->setup[i];
        if (!is_storable(&entry->signature) || span(&entry->contributors) > common->workers) {
            return RK_FAIL(error, REKNIT_INVALID, "set-up entry %zu is no call of this job", i);
        }
    }
    return REKNIT_OK;
}

static void put_description(rk_buffer *buffer, const rk_saved_entry *entry) {
    const rk_signature *signature = &entry->signature;
    rk_put_u8(buffer, kind_code(signature->kind));
    rk_put_u8(buffer, signature->type);
    rk_put_u8(buffer, signature->op);
    rk_put_u32(buffer, signature->root);
    rk_put_u64(buffer, signature->count);
    rk_put_u64(buffer, signature->key);
    size_t label_length = strnlen(signature->key_label, sizeof signature->key_label - 1);
    rk_put_u32(buffer, (uint32_t)label_length);
    rk_put_bytes(buffer, signature->key_label, label_length);
    put_set(buffer, &entry->contributors);
    rk_put_u64(buffer, entry->result.length);
}

static bool get_description(rk_reader *reader, uint32_t workers, rk_saved_entry *entry) {
    rk_signature *signature = &entry->signature;
    uint8_t code = rk_get_u8(reader);
    signature->kind = (uint8_t)(code < RK_COUNT(stored_kinds) ? stored_kinds[code] : RK_CALL_KINDS);
    signature->type = rk_get_u8(reader);
    signature->op = rk_get_u8(reader);
    signature->root = rk_get_u32(reader);
    signature->count = rk_get_u64(reader);
    signature->key = rk_get_u64(reader);
    rk_get_string(reader, signature->key_label, sizeof signature->key_label);
    get_set(reader, workers, &entry->contributors);
    entry->result.length = rk_get_u64(reader);
    return rk_reader_done(reader) && is_storable(signature);
}

uint64_t rk_disk_common_length(const rk_saved_common *common) {
    uint64_t length = sizeof(uint64_t) + common->shared.length;
    rk_buffer description = {0};
    for (size_t i = 0; i < common->setup_count; i++) {
        rk_buffer_clear(&description);
        put_description(&description, &common->setup[i]);
        length += sizeof(uint64_t) + description.length + common->setup[i].result.length;
    }
    rk_buffer_free(&description);
    return length;
}

static void put_u64(rk_disk_output *output, uint64_t value) {
    rk_disk_output_put(output, &value, sizeof value);
}

void rk_disk_put_common(rk_disk_output *output, const rk_saved_common *common) {
    put_u64(output, common->setup_count);
    rk_buffer description = {0};
    for (size_t i = 0; i < common->setup_count; i++) {
        const rk_saved_entry *entry = &common->setup[i];
        rk_buffer_clear(&description);
        put_description(&description, entry);
        put_u64(output, description.length);
        rk_disk_output_put(output, description.data, description.length);
        rk_disk_output_put(output, entry->result.bytes, entry->result.length);
    }
    rk_buffer_free(&description);
    rk_disk_output_put(output, common->shared.bytes, common->shared.length);
}

static reknit_status get_entry(rk_disk_input *input, uint32_t workers, const rk_disk_reader *reader,
                               rk_error *error) {
    uint8_t description[MAX_DESCRIPTION_SIZE];
    uint64_t length;
    RK_TRY(get_u64(input, &length, error));
    if (length > sizeof description) {
        return damaged(input, "has a damaged set-up entry", error);
    }
    RK_TRY(rk_disk_input_get(input, description, length, error));
    rk_reader fields = rk_reader_of(description, length);
    rk_saved_entry entry = {0};
    if (!get_description(&fields, workers, &entry)) {
        return damaged(input, "has a damaged set-up entry", error);
    }
    RK_TRY(rk_disk_input_expect(input, entry.result.length, error));
    uint8_t *place = NULL;
    if (reader && reader->entry) {
        RK_TRY(reader->entry(reader->context, &entry, &place, error));
    }
    return rk_disk_input_get(input, place, entry.result.length, error);
}

static reknit_status get_entries(rk_disk_input *input, uint32_t workers,
                                 const rk_disk_reader *reader, rk_error *error) {
    uint64_t count;
    RK_TRY(get_u64(input, &count, error));
    for (uint64_t i = 0; i < count; i++) {
        RK_TRY(get_entry(input, workers, reader, error));
    }
    return REKNIT_OK;
}

reknit_status rk_disk_get_payload(rk_disk_input *input, const rk_disk_header *header,
                                  const rk_disk_reader *reader, rk_error *error) {
    bool common = header->file.part.kind == RK_PART_COMMON;
    if (common) {
        RK_TRY(get_entries(input, header->workers, reader, error));
    }
    uint8_t *place = NULL;
    if (reader && common) {
        RK_TRY(reader->shared(reader->context, &header->local_owners, input->left, &place, error));
    } else if (reader) {
        RK_TRY(reader->local(reader->context, header->file.part.index, input->left, &place, error));
    }
    RK_TRY(rk_disk_input_get(input, place, input->left, error));
    if (header->format == 1 && rk_disk_input_checksum(input) != header->payload_checksum) {
        return damaged(input, "fails its checksum", error);
    }
    return REKNIT_OK;
}
