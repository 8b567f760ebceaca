/* The bytes of the common and slot files. They are stored for ever, so they share no encoding with
 * the wire, and any change needs a new RK_DISK_FORMAT and a reader for this one. */
#pragma once

#include "disk/stream.h"

/* A file, as the manifest lists it. */
typedef struct {
    uint32_t slot;
    uint64_t size;
    uint64_t checksum; /* of its header, which holds that of its payload */
} rk_disk_part;

typedef struct {
    rk_disk_part part;
    uint64_t payload_length;
    uint64_t payload_checksum;
    /* Only in the common file. They are here so that sealing need not read its payload. */
    uint32_t workers;
    rk_slot_set local_owners;
    char environment[RK_ENVIRONMENT_SIZE];
} rk_disk_header;

/* Fills an empty buffer, and sets header->part.checksum. */
void rk_disk_put_header(rk_buffer *buffer, const rk_saved_id *id, rk_disk_header *header);

/* Checks the header's checksum, the file's size, and that the file is this checkpoint's and this
 * slot's. */
REKNIT_MUST_USE reknit_status rk_disk_get_header(rk_disk_input *input, const rk_saved_id *id,
                                                 uint32_t slot, rk_disk_header *header,
                                                 rk_error *error);

/* The same for a file that is not open. */
REKNIT_MUST_USE reknit_status rk_disk_peek(int folder, const rk_saved_id *id, uint32_t slot,
                                           rk_disk_header *header, rk_error *error);

/* INVALID for what would not read back. */
REKNIT_MUST_USE reknit_status rk_disk_check_common(const rk_saved_common *common, rk_error *error);
void rk_disk_put_common(rk_disk_output *output, const rk_saved_common *common);

/* Reads what follows the header, and checks its checksum. `reader` may be NULL. */
REKNIT_MUST_USE reknit_status rk_disk_get_payload(rk_disk_input *input,
                                                  const rk_disk_header *header,
                                                  const rk_disk_reader *reader, rk_error *error);
