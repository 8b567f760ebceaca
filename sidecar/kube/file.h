#pragma once

#include "base/buffer.h"

/* Appends a whole file of at most `limit` bytes. `directory` is a descriptor, or AT_FDCWD. */
REKNIT_MUST_USE reknit_status rk_file_read_at(int directory, const char *path, size_t limit,
                                              rk_buffer *contents, rk_error *error);
