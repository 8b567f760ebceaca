/* Values as people type them. Spaces around a value, and before a unit, are ignored. A refusal is
 * REKNIT_INVALID and says only what would do: the caller puts the key and the value before it. */
#pragma once

#include "base/text.h"

/* true, yes, on or 1, and their opposites, in any case. */
REKNIT_MUST_USE reknit_status rk_parse_bool(const char *text, bool *value, rk_error *error);

/* A whole number from `least` to `most`. */
REKNIT_MUST_USE reknit_status rk_parse_count(const char *text, uint32_t least, uint32_t most,
                                             uint32_t *value, rk_error *error);

/* "90" (seconds), "1m30s", "1.5s", "500ms", "2 min"; a year at most. */
REKNIT_MUST_USE reknit_status rk_parse_duration(const char *text, int64_t *milliseconds,
                                                rk_error *error);

/* "512Mi", "1.5GiB" (powers of 1024), "2G", "2GB" (powers of 1000), or bytes; 64Ti at most. */
REKNIT_MUST_USE reknit_status rk_parse_size(const char *text, uint64_t *bytes, rk_error *error);

/* Exact, and readable by rk_parse_size and by Kubernetes: "2Gi", "2000000001". */
rk_short_text rk_size_quantity(uint64_t bytes);

/* "0.5" or "500m"; 1024 cores at most. */
REKNIT_MUST_USE reknit_status rk_parse_cpu(const char *text, uint64_t *millicores, rk_error *error);

/* Copies `text` without the spaces around it. Returns false if it does not fit. */
REKNIT_MUST_USE bool rk_trim(char *to, size_t size, const char *text);
