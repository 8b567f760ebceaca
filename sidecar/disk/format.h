/* The bytes of the .rk files. They are stored for ever, so they share no encoding with the wire,
 * and any change needs a new RK_DISK_FORMAT and a reader for each earlier one. */
#pragma once

#include "disk/input.h"
#include "disk/output.h"

/* A file, as the manifest lists it. */
typedef struct {
    rk_disk_part part;
    uint64_t size;
    uint64_t checksum; /* of its header */
} rk_disk_file;

typedef struct {
    rk_disk_file file;
    uint32_t format;
    uint64_t job; /* 0 in format 1 */
    rk_saved_id id;
    uint64_t payload_length;
    uint64_t payload_checksum; /* in format 1, which has no blocks */
    rk_image_layout image;     /* in all but a slot's file */
    /* Only in the common file. They are here so that a commit need not read its payload. */
    uint32_t image_shares;
    uint32_t workers;
    rk_slot_set local_owners;
    char environment[RK_ENVIRONMENT_SIZE];
} rk_disk_header;

typedef struct {
    uint64_t offset;
    uint64_t length;
} rk_disk_range;

/* The bytes of the image that a share holds. It may hold none. */
rk_disk_range rk_disk_share_range(const rk_image_layout *layout, rk_disk_part part);

/* Fills an empty buffer, and sets header->file.checksum. */
void rk_disk_put_header(rk_buffer *buffer, rk_disk_header *header);

/* Checks the header's checksum, the file's size, and that the file is this part of this checkpoint.
 * A frozen share may have been written for any checkpoint. */
REKNIT_MUST_USE reknit_status rk_disk_get_header(rk_disk_input *input, const rk_saved_id *id,
                                                 rk_disk_part part, rk_disk_header *header,
                                                 rk_error *error);

/* The same for a file that is not open. */
REKNIT_MUST_USE reknit_status rk_disk_peek(int folder, const rk_saved_id *id, rk_disk_part part,
                                           rk_disk_header *header, rk_error *error);

/* INVALID for what would not read back. */
REKNIT_MUST_USE reknit_status rk_disk_check_common(const rk_saved_common *common, rk_error *error);
uint64_t rk_disk_common_length(const rk_saved_common *common);
void rk_disk_put_common(rk_disk_output *output, const rk_saved_common *common);

/* Reads what follows the header, and checks it. `reader` is NULL to check only, as for a share. */
REKNIT_MUST_USE reknit_status rk_disk_get_payload(rk_disk_input *input,
                                                  const rk_disk_header *header,
                                                  const rk_disk_reader *reader, rk_error *error);
