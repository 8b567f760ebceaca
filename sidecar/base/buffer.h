/* The one checked buffer. Integers are little-endian. */
#pragma once

#include "base/status.h"

/* Grows as it is written, and keeps a NUL after its bytes. {0} is an empty one. */
typedef struct {
    uint8_t *data;
    size_t length;
    size_t capacity;
} rk_buffer;

void rk_buffer_free(rk_buffer *buffer);
void rk_buffer_clear(rk_buffer *buffer);

/* Removes the first `length` bytes. */
void rk_buffer_drop(rk_buffer *buffer, size_t length);

/* The contents as a C string; never NULL. */
const char *rk_buffer_text(const rk_buffer *buffer);

void rk_put_bytes(rk_buffer *buffer, const void *bytes, size_t length);
void rk_put_format(rk_buffer *buffer, const char *format, ...) RK_PRINTF(2, 3);
void rk_put_u8(rk_buffer *buffer, uint8_t value);
void rk_put_u16(rk_buffer *buffer, uint16_t value);
void rk_put_u32(rk_buffer *buffer, uint32_t value);
void rk_put_u64(rk_buffer *buffer, uint64_t value);

/* With its length before it, for rk_get_string. */
void rk_put_string(rk_buffer *buffer, const char *text);

/* A read past the end gives zeros and sets `failed`, so a decoder checks once, when it is done. */
typedef struct {
    const uint8_t *next;
    size_t left;
    bool failed;
} rk_reader;

rk_reader rk_reader_of(const void *bytes, size_t length);

/* True if every read succeeded and nothing is left over. */
REKNIT_MUST_USE bool rk_reader_done(const rk_reader *reader);

void rk_get_bytes(rk_reader *reader, void *bytes, size_t length);
uint8_t rk_get_u8(rk_reader *reader);
uint16_t rk_get_u16(rk_reader *reader);
uint32_t rk_get_u32(rk_reader *reader);
uint64_t rk_get_u64(rk_reader *reader);

/* A u32 that must be below `limit`. */
uint32_t rk_get_below(rk_reader *reader, uint32_t limit);

/* Fails if the string does not fit in `size` bytes with its NUL. */
void rk_get_string(rk_reader *reader, char *text, size_t size);
