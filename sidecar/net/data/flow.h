/* What the two ends of a data link have in common. */
#pragma once

#include <stdint.h>

#include "base/status.h"

enum {
    /* The most payload that one call moves, so that no link starves the thread's other work. */
    RK_FLOW_LIMIT = 1024 * 1024,
    RK_MIN_ZERO_COPY = 32 * 1024 /* a shorter copy costs less than a second system call */
};

typedef enum {
    RK_FLOW_DONE,
    RK_FLOW_BLOCKED, /* the socket will give an event when there is more to do */
    RK_FLOW_YIELDED, /* stopped at the limit, so no event need come */
    RK_FLOW_FAILED
} rk_flow;

/* A frame's payload. If `file` is not -1 it has the same bytes at `offset`, and a plain link sends
 * those pages with sendfile, without a copy. They must stay unchanged until the peer has read them.
 */
typedef struct {
    const uint8_t *bytes;
    int file;
    uint64_t offset;
} rk_payload;

/* Says why a connection ended, given its errno, or 0 if the peer closed it. */
void rk_error_set_link_ended(rk_error *error, int cause);
