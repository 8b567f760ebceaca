/* Reads a file, and keeps it out of the page cache, which counts against the sidecar's memory. */
#pragma once

#include "base/buffer.h"
#include "disk/blocks.h"
#include "disk/folder.h"

/* Its errors name the file. One that is missing, short or unreadable is RK_DISK_DAMAGED. */
typedef struct {
    rk_disk_name name;
    int file;
    uint64_t size;
    uint64_t left;    /* not yet given to the caller */
    uint64_t offset;  /* of the next read from the file */
    uint64_t dropped; /* pages up to here have left the cache */
    uint8_t *buffer;
    rk_reader buffered;
    XXH3_state_t *hash; /* of what was given to the caller, before any blocks */

    uint8_t *block; /* NULL until the blocks start */
    uint64_t block_number;
    uint64_t blocks_at;
    uint64_t blocks_length; /* without their checksums */
    uint64_t seed;
} rk_disk_input;

/* Close it even if this fails. */
REKNIT_MUST_USE reknit_status rk_disk_input_open(rk_disk_input *input, int folder, const char *name,
                                                 rk_error *error);
void rk_disk_input_close(rk_disk_input *input);

/* The rest of the file is `length` bytes in blocks. Each is checked before any of it is given. */
void rk_disk_input_start_blocks(rk_disk_input *input, uint64_t length, uint64_t seed);

/* To an offset among those bytes. */
void rk_disk_input_seek(rk_disk_input *input, uint64_t offset);

/* For a length that came from the file, before memory is found for it. */
REKNIT_MUST_USE reknit_status rk_disk_input_expect(const rk_disk_input *input, uint64_t length,
                                                   rk_error *error);

/* With a NULL `place`, the bytes are only checked. */
REKNIT_MUST_USE reknit_status rk_disk_input_get(rk_disk_input *input, void *place, uint64_t length,
                                                rk_error *error);

/* The checksum of what was read since the last call. */
uint64_t rk_disk_input_checksum(rk_disk_input *input);
