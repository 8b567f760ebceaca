/* manifest.json, and the checking of a checkpoint against it. */
#pragma once

#include "journal/vault_codec.h"

typedef struct {
    uint32_t count;
    rk_vault_part parts[1 + RK_MAX_WORKERS]; /* the common file, and then by slot */
} rk_vault_manifest;

/* Fills an empty buffer. All who seal one checkpoint get the same bytes. */
void rk_vault_put_manifest(rk_buffer *text, const rk_saved_id *id, uint32_t workers,
                           const rk_vault_manifest *manifest);

/* RK_VAULT_TOO_NEW only if its checksum holds, so that damage cannot pass for a later format. */
REKNIT_MUST_USE reknit_status rk_vault_get_manifest(int folder, const rk_saved_id *id,
                                                    rk_vault_manifest *manifest, rk_error *error);

typedef enum {
    RK_VAULT_HEADERS,
    RK_VAULT_EVERY_BYTE
} rk_vault_depth;

/* Checks the manifest and all of its files, and gives the common file's header. */
REKNIT_MUST_USE reknit_status rk_vault_verify(int folder, const rk_saved_id *id,
                                              rk_vault_depth depth, rk_vault_header *common,
                                              rk_error *error);
