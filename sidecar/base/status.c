#include "base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

void rk_error_set(rk_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
}

void rk_error_set_errno(rk_error *error, const char *format, ...) {
    char storage[128];
    const char *cause = strerror_r(errno, storage, sizeof storage);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    rk_text_append(error->text, sizeof error->text, ": %s", cause);
}

void rk_error_prefix(rk_error *error, const char *format, ...) {
    rk_error cause = *error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    rk_text_append(error->text, sizeof error->text, ": %s", cause.text);
}

void rk_panic(const char *file, int line, const char *what) {
    fprintf(stderr, "reknit: bug at %s:%d: %s\n", file, line, what);
    abort();
}
