/* Writes a file under its final name, from its start to its end, which is all that a mounted bucket
 * allows. It keeps out of the page cache, which counts against the sidecar's memory. */
#pragma once

#include "base/buffer.h"
#include "disk/blocks.h"
#include "disk/folder.h"

/* The first failure sticks, and later calls do nothing, so a caller checks once, at the finish. */
typedef struct {
    int folder;
    int file;
    rk_disk_name name;
    rk_write_guard *guard;
    reknit_status status;
    rk_error error;
    int failure; /* the errno, if the system refused */
    uint8_t *block;
    size_t filled;
    uint64_t block_number;
    uint64_t seed;
    uint64_t offset;  /* written so far */
    uint64_t flushed; /* the disk was asked to write up to here */
    uint64_t dropped; /* pages up to here have left the cache */
} rk_disk_output;

/* Begins with `head`. It never replaces a file: that is EEXIST. */
void rk_disk_output_start(rk_disk_output *output, int folder, const char *name,
                          const rk_buffer *head);

/* What follows is put in blocks, and is read through `guard`. */
void rk_disk_output_start_blocks(rk_disk_output *output, uint64_t seed, rk_write_guard *guard);
void rk_disk_output_put(rk_disk_output *output, const void *bytes, uint64_t length);
void rk_disk_output_put_image(rk_disk_output *output, uint64_t offset, uint64_t length);

/* Makes the file and its name durable, or else removes it. Either way it frees all. */
REKNIT_MUST_USE reknit_status rk_disk_output_finish(rk_disk_output *output, rk_error *error);

/* A small file in one step. Returns 0 or an errno. */
REKNIT_MUST_USE int rk_disk_put_file(int folder, const char *name, const rk_buffer *contents);
