#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool rk_text_copy(char *to, size_t size, const char *from) {
    size_t length = strnlen(from, size - 1);
    memcpy(to, from, length);
    to[length] = '\0';
    return from[length] == '\0';
}

void rk_text_append(char *to, size_t size, const char *format, ...) {
    size_t used = strnlen(to, size - 1);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(to + used, size - used, format, arguments);
    va_end(arguments);
}

rk_short_text rk_text_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    while (amount >= 1024) {
        amount /= 1024;
        unit++;
    }
    rk_short_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 1 : 0, amount, units[unit]);
    return result;
}

rk_short_text rk_text_duration(int64_t milliseconds) {
    static const struct {
        const char *name;
        int64_t milliseconds;
    } units[] = {{"h", 3600000}, {"m", 60000}, {"s", 1000}, {"ms", 1}};
    rk_short_text result = {""};
    for (size_t i = 0; i < RK_COUNT(units); i++) {
        if (milliseconds >= units[i].milliseconds) {
            rk_text_append(result.text, sizeof result.text, "%" PRId64 "%s",
                           milliseconds / units[i].milliseconds, units[i].name);
            milliseconds %= units[i].milliseconds;
        }
    }
    return result.text[0] ? result : (rk_short_text){"0s"};
}

size_t rk_text_character_length(const char *text) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80) {
        return 1;
    }
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8) {
        return 0;
    }
    size_t length = 2 + (size_t)(bytes[0] >= 0xe0) + (size_t)(bytes[0] >= 0xf0);
    uint32_t code = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < smallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

void rk_text_mend(char *text) {
    while (*text) {
        size_t length = rk_text_character_length(text);
        if (length == 0) {
            *text = '?';
        }
        text += length;
    }
}
