#include "base/buffer.h"

#include <endian.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void rk_buffer_free(rk_buffer *buffer) {
    free(buffer->data);
    *buffer = (rk_buffer){0};
}

void rk_buffer_clear(rk_buffer *buffer) {
    rk_buffer_drop(buffer, buffer->length);
}

void rk_buffer_drop(rk_buffer *buffer, size_t length) {
    RK_ASSERT(length <= buffer->length);
    if (length > 0) {
        buffer->length -= length;
        memmove(buffer->data, buffer->data + length, buffer->length + 1);
    }
}

const char *rk_buffer_text(const rk_buffer *buffer) {
    return buffer->data ? (const char *)buffer->data : "";
}

static uint8_t *extend(rk_buffer *buffer, size_t length) {
    RK_ASSERT(length < SIZE_MAX - buffer->length);
    buffer->data = rk_grow(buffer->data, &buffer->capacity, buffer->length + length + 1, 1);
    uint8_t *added = buffer->data + buffer->length;
    buffer->length += length;
    buffer->data[buffer->length] = 0;
    return added;
}

void rk_put_bytes(rk_buffer *buffer, const void *bytes, size_t length) {
    if (length > 0) {
        memcpy(extend(buffer, length), bytes, length);
    }
}

void rk_put_format(rk_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    RK_ASSERT(length >= 0);
    va_start(arguments, format);
    vsnprintf((char *)extend(buffer, (size_t)length), (size_t)length + 1, format, arguments);
    va_end(arguments);
}

void rk_put_u8(rk_buffer *buffer, uint8_t value) {
    rk_put_bytes(buffer, &value, sizeof value);
}

void rk_put_u16(rk_buffer *buffer, uint16_t value) {
    value = htole16(value);
    rk_put_bytes(buffer, &value, sizeof value);
}

void rk_put_u32(rk_buffer *buffer, uint32_t value) {
    value = htole32(value);
    rk_put_bytes(buffer, &value, sizeof value);
}

void rk_put_u64(rk_buffer *buffer, uint64_t value) {
    value = htole64(value);
    rk_put_bytes(buffer, &value, sizeof value);
}

void rk_put_string(rk_buffer *buffer, const char *text) {
    size_t length = strlen(text);
    RK_ASSERT(length <= UINT32_MAX);
    rk_put_u32(buffer, (uint32_t)length);
    rk_put_bytes(buffer, text, length);
}

rk_reader rk_reader_of(const void *bytes, size_t length) {
    return (rk_reader){.next = bytes, .left = length};
}

bool rk_reader_done(const rk_reader *reader) {
    return !reader->failed && reader->left == 0;
}

void rk_get_bytes(rk_reader *reader, void *bytes, size_t length) {
    if (length == 0) {
        return;
    }
    if (reader->failed || length > reader->left) {
        reader->failed = true;
        memset(bytes, 0, length);
        return;
    }
    memcpy(bytes, reader->next, length);
    reader->next += length;
    reader->left -= length;
}

uint8_t rk_get_u8(rk_reader *reader) {
    uint8_t value;
    rk_get_bytes(reader, &value, sizeof value);
    return value;
}

uint16_t rk_get_u16(rk_reader *reader) {
    uint16_t value;
    rk_get_bytes(reader, &value, sizeof value);
    return le16toh(value);
}

uint32_t rk_get_u32(rk_reader *reader) {
    uint32_t value;
    rk_get_bytes(reader, &value, sizeof value);
    return le32toh(value);
}

uint64_t rk_get_u64(rk_reader *reader) {
    uint64_t value;
    rk_get_bytes(reader, &value, sizeof value);
    return le64toh(value);
}

uint32_t rk_get_below(rk_reader *reader, uint32_t limit) {
    uint32_t value = rk_get_u32(reader);
    if (value >= limit) {
        reader->failed = true;
        return 0;
    }
    return value;
}

void rk_get_string(rk_reader *reader, char *text, size_t size) {
    uint32_t length = rk_get_below(reader, (uint32_t)RK_MIN(size, UINT32_MAX));
    rk_get_bytes(reader, text, length);
    text[length] = '\0';
}
