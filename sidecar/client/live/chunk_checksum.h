/* The checksum of a chunk of lent state. Checkpoints on disk hold these, so they must not change.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t rk_chunk_checksum(uint64_t offset, const uint8_t *bytes, size_t length);
