#include "disk/input.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"

#define NO_BLOCK UINT64_MAX

enum {
    BUFFER_SIZE = 16 << 10,
    CHUNK = 256 << 10,
    WINDOW = 8 << 20
};

/* Being refused, or short of descriptors, says nothing about the file. */
static reknit_status fail_by_errno(const rk_disk_input *input, rk_error *error) {
    if (errno == ENOENT || errno == ESTALE) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s is missing", input->name.text);
    }
    bool damaged = errno == EIO || errno == EBADMSG || errno == EUCLEAN || errno == ELOOP;
    rk_error_set_errno(error, "cannot read %s", input->name.text);
    return damaged ? RK_DISK_DAMAGED : REKNIT_SYSTEM;
}

reknit_status rk_disk_input_open(rk_disk_input *input, int folder, const char *name,
                                 rk_error *error) {
    *input = (rk_disk_input){.buffer = rk_allocate(BUFFER_SIZE, 1), .hash = XXH3_createState()};
    RK_ASSERT(input->hash);
    XXH3_64bits_reset(input->hash);
    rk_text_copy(input->name.text, sizeof input->name.text, name);
    /* Without O_NONBLOCK, a pipe of that name would hold us for ever. */
    input->file = openat(folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    struct stat found;
    if (input->file < 0 || fstat(input->file, &found) != 0) {
        return fail_by_errno(input, error);
    }
    if (!S_ISREG(found.st_mode)) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s is not a file", name);
    }
    input->size = input->left = (uint64_t)found.st_size;
    return REKNIT_OK;
}

void rk_disk_input_close(rk_disk_input *input) {
    if (input->file >= 0) {
        posix_fadvise(input->file, 0, 0, POSIX_FADV_DONTNEED);
        close(input->file);
    }
    free(input->buffer);
    free(input->block);
    XXH3_freeState(input->hash);
}

reknit_status rk_disk_input_expect(const rk_disk_input *input, uint64_t length, rk_error *error) {
    if (length > input->left) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s is shorter than its contents say",
                       input->name.text);
    }
    return REKNIT_OK;
}

static reknit_status read_fully(rk_disk_input *input, uint8_t *place, size_t length,
                                rk_error *error) {
    for (size_t done = 0; done < length;) {
        ssize_t count =
            pread(input->file, place + done, length - done, (off_t)(input->offset + done));
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            return RK_FAIL(error, RK_DISK_DAMAGED, "%s shrank as it was read", input->name.text);
        } else if (errno != EINTR) {
            return fail_by_errno(input, error);
        }
    }
    input->offset += length;
    if (input->offset - input->dropped >= WINDOW) {
        posix_fadvise(input->file, (off_t)input->dropped, WINDOW, POSIX_FADV_DONTNEED);
        input->dropped += WINDOW;
    }
    return REKNIT_OK;
}

void rk_disk_input_start_blocks(rk_disk_input *input, uint64_t length, uint64_t seed) {
    input->blocks_at = input->size - input->left;
    input->blocks_length = input->left = length;
    input->seed = seed;
    input->block = rk_allocate(RK_MIN(length, RK_DISK_BLOCK) + sizeof(uint64_t), 1);
    input->block_number = NO_BLOCK;
}

void rk_disk_input_seek(rk_disk_input *input, uint64_t offset) {
    RK_ASSERT(input->block && offset <= input->blocks_length);
    input->left = input->blocks_length - offset;
}

static reknit_status load_block(rk_disk_input *input, uint64_t number, size_t length,
                                rk_error *error) {
    uint64_t offset = input->blocks_at + rk_disk_blocks_size(number * RK_DISK_BLOCK);
    if (offset != input->offset) {
        posix_fadvise(input->file, 0, 0, POSIX_FADV_DONTNEED);
        input->offset = input->dropped = offset;
    }
    input->block_number = NO_BLOCK;
    uint64_t checksum;
    RK_TRY(read_fully(input, input->block, length + sizeof checksum, error));
    memcpy(&checksum, input->block + length, sizeof checksum);
    if (checksum != rk_disk_block_checksum(input->block, length, input->seed, number)) {
        return RK_FAIL(error, RK_DISK_DAMAGED, "%s fails its checksum", input->name.text);
    }
    input->block_number = number;
    return REKNIT_OK;
}

/* This and the next take at least one byte, and at most `wanted`. */
static reknit_status get_from_block(rk_disk_input *input, uint8_t *place, size_t wanted,
                                    size_t *count, rk_error *error) {
    uint64_t at = input->blocks_length - input->left;
    uint64_t number = at / RK_DISK_BLOCK;
    size_t length = RK_MIN(input->blocks_length - number * RK_DISK_BLOCK, RK_DISK_BLOCK);
    if (number != input->block_number) {
        RK_TRY(load_block(input, number, length, error));
    }
    *count = RK_MIN(wanted, length - at % RK_DISK_BLOCK);
    if (place) {
        memcpy(place, input->block + at % RK_DISK_BLOCK, *count);
    }
    return REKNIT_OK;
}

static reknit_status get_plain(rk_disk_input *input, uint8_t *place, size_t wanted, size_t *count,
                               rk_error *error) {
    rk_reader *buffered = &input->buffered;
    if (buffered->left == 0 && place && wanted >= BUFFER_SIZE) {
        *count = wanted;
        RK_TRY(read_fully(input, place, wanted, error));
        XXH3_64bits_update(input->hash, place, wanted);
        return REKNIT_OK;
    }
    if (buffered->left == 0) {
        size_t length = RK_MIN(input->left, BUFFER_SIZE);
        RK_TRY(read_fully(input, input->buffer, length, error));
        *buffered = rk_reader_of(input->buffer, length);
    }
    *count = RK_MIN(wanted, buffered->left);
    XXH3_64bits_update(input->hash, buffered->next, *count);
    if (place) {
        memcpy(place, buffered->next, *count);
    }
    *buffered = rk_reader_of(buffered->next + *count, buffered->left - *count);
    return REKNIT_OK;
}

reknit_status rk_disk_input_get(rk_disk_input *input, void *place, uint64_t length,
                                rk_error *error) {
    RK_TRY(rk_disk_input_expect(input, length, error));
    for (uint64_t done = 0; done < length;) {
        size_t count = 0;
        uint8_t *next = place ? (uint8_t *)place + done : NULL;
        RK_TRY((input->block ? get_from_block : get_plain)(
            input, next, RK_MIN(length - done, CHUNK), &count, error));
        done += count;
        input->left -= count;
    }
    return REKNIT_OK;
}

uint64_t rk_disk_input_checksum(rk_disk_input *input) {
    uint64_t checksum = XXH3_64bits_digest(input->hash);
    XXH3_64bits_reset(input->hash);
    return checksum;
}
