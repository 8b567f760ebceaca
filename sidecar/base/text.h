/* Text in fixed arrays. Every result is terminated. */
#pragma once

#include "base/status.h"

/* Returns false if `from` had to be cut. */
bool rk_text_copy(char *to, size_t size, const char *from);

/* Appends as much as fits. */
void rk_text_append(char *to, size_t size, const char *format, ...) RK_PRINTF(3, 4);

typedef struct {
    char text[24];
} rk_short_text;

/* "512 B", "1.5 GiB". */
rk_short_text rk_text_bytes(uint64_t bytes);

/* "250ms", "5s", "1m30s". */
rk_short_text rk_text_duration(int64_t milliseconds);

/* The length of the well-formed UTF-8 character that starts `text`, or 0. */
size_t rk_text_character_length(const char *text);

/* Replaces each byte that is not well-formed UTF-8, as cutting can leave, with '?'. */
void rk_text_mend(char *text);
