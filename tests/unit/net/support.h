/* What the tests of control and data links share. Everything stays on loopback. */
#pragma once

#include <criterion/criterion.h>
#include <string.h>

#include "base/clock.h"
#include "net/credentials.h"

#define LOOPBACK "127.0.0.1"
#define LOOPBACK_V6 "::1"

enum {
    PATIENCE_MS = 20000
};

#define ASSERT_OK(call)                                                                            \
    do {                                                                                           \
        rk_error error = {0};                                                                      \
        reknit_status status = (call);                                                             \
        cr_assert_eq(status, REKNIT_OK, "%s", error.text);                                         \
    } while (0)

#define ASSERT_CONTAINS(text, part) cr_assert_not_null(strstr(text, part), "got: %s", text)

/* Runs `step` until `condition` holds, and fails the test if that takes too long. */
#define AWAIT(condition, step)                                                                     \
    for (int64_t give_up = rk_now_ms() + PATIENCE_MS; !(condition); (step)) {                      \
        cr_assert_lt(rk_now_ms(), give_up, "never true: %s", #condition);                          \
    }

/* Runs `step` again and again for a while, to show that something does not happen. */
#define KEEP_ON(milliseconds, step)                                                                \
    for (int64_t stop = rk_now_ms() + (milliseconds); rk_now_ms() < stop;) {                       \
        (step);                                                                                    \
    }

/* Bytes that differ by `seed` and repeat at no power of two. The caller frees them. */
uint8_t *pattern_of(size_t length, unsigned seed);

/* A port on which nothing listens, for as long as `*holder` stays open. */
uint16_t refusing_port(int *holder);

/* A blocking connection. */
int connect_to(uint16_t port);

bool is_readable(int fd, int timeout_ms);

/* True once the other end has closed or reset it. Discards what it has sent. */
bool is_closed(int fd);

void skip_without_ipv6(void);

/* Counts the open descriptors, and those of them that a program run by exec would inherit. */
int count_descriptors(int *inheritable);
