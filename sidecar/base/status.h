/* The one error convention. A function that can fail returns a must-use reknit_status and, when
 * that is not REKNIT_OK, says why in the caller's rk_error. Bugs hit RK_ASSERT; input never does.
 */
#pragma once

#include "reknit.h"

#define RK_PRINTF(format_at, arguments_at) __attribute__((format(printf, format_at, arguments_at)))
#define RK_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define RK_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RK_MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    RK_ERROR_SIZE = 1024
};

typedef struct {
    char text[RK_ERROR_SIZE];
} rk_error;

void rk_error_set(rk_error *error, const char *format, ...) RK_PRINTF(2, 3);

/* Appends ": " and the text of errno. */
void rk_error_set_errno(rk_error *error, const char *format, ...) RK_PRINTF(2, 3);

/* Puts "context: " before the text that a lower layer left. */
void rk_error_prefix(rk_error *error, const char *format, ...) RK_PRINTF(2, 3);

/* For `return RK_FAIL(...)`. Macros, so that static analysis sees which status comes back. */
#define RK_FAIL(error, status, ...) (rk_error_set(error, __VA_ARGS__), (status))
#define RK_FAIL_ERRNO(error, ...) (rk_error_set_errno(error, __VA_ARGS__), REKNIT_SYSTEM)

/* Returns from the calling function unless the call succeeds. */
#define RK_TRY(call)                                                                               \
    do {                                                                                           \
        reknit_status rk_tried = (call);                                                           \
        if (rk_tried != REKNIT_OK) {                                                               \
            return rk_tried;                                                                       \
        }                                                                                          \
    } while (0)

/* Stays on in release builds. */
#define RK_ASSERT(condition) ((condition) ? (void)0 : rk_panic(__FILE__, __LINE__, #condition))

_Noreturn void rk_panic(const char *file, int line, const char *what);
