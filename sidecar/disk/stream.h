/* Buffered, checksummed files that keep out of the page cache, which counts against the sidecar's
 * memory limit. */
#pragma once

#include <xxhash.h>

#include "disk/folder.h"

/* A file that takes its name only when it is whole and durable. The first failure sticks, and later
 * calls do nothing, so a writer checks once, in rk_disk_output_finish. */
typedef struct {
    int folder;
    int file;
    int failure; /* an errno */
    rk_disk_name temporary;
    rk_buffer pending;
    uint64_t offset;  /* where `pending` goes */
    uint64_t flushed; /* the disk was asked to write up to here */
    uint64_t dropped; /* pages up to here have left the cache */
    XXH3_state_t *hash;
} rk_disk_output;

/* The payload starts after `head_length` bytes, which are written last. */
void rk_disk_output_start(rk_disk_output *output, int folder, size_t head_length);
void rk_disk_output_put(rk_disk_output *output, const void *bytes, uint64_t length);

/* Returns the payload's checksum. Afterwards `offset` is the file's size. */
uint64_t rk_disk_output_end_payload(rk_disk_output *output);

/* Returns 0 or an errno, and frees all. It never replaces a file: that is EEXIST. */
REKNIT_MUST_USE int rk_disk_output_finish(rk_disk_output *output, const rk_buffer *head,
                                          const char *name);

/* The same for a small file in one step. */
REKNIT_MUST_USE int rk_disk_put_file(int folder, const char *name, const rk_buffer *contents);

/* Its errors name the file. One that is missing, short or unreadable is RK_DISK_DAMAGED. */
typedef struct {
    rk_disk_name name;
    int file;
    uint64_t size;
    uint64_t left;    /* not yet given to the caller */
    uint64_t offset;  /* read from the file so far */
    uint64_t dropped; /* pages up to here have left the cache */
    uint8_t *buffer;
    rk_reader buffered;
    XXH3_state_t *hash; /* of what was given to the caller */
} rk_disk_input;

/* Close it even if this fails. */
REKNIT_MUST_USE reknit_status rk_disk_input_open(rk_disk_input *input, int folder, const char *name,
                                                 rk_error *error);
void rk_disk_input_close(rk_disk_input *input);

/* For a length that came from the file, before memory is found for it. */
REKNIT_MUST_USE reknit_status rk_disk_input_expect(const rk_disk_input *input, uint64_t length,
                                                   rk_error *error);

/* With a NULL `place`, the bytes go only into the checksum. */
REKNIT_MUST_USE reknit_status rk_disk_input_get(rk_disk_input *input, void *place, uint64_t length,
                                                rk_error *error);

/* The checksum of what was read since the last call. */
uint64_t rk_disk_input_checksum(rk_disk_input *input);
