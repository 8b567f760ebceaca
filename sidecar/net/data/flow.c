#include "net/data/flow.h"

#include <errno.h>

void rk_error_set_link_ended(rk_error *error, int cause) {
    if (cause == 0) {
        rk_error_set(error, "the peer closed the connection");
    } else if (cause == ETIMEDOUT) {
        rk_error_set(error, "the peer's host has stopped answering");
    } else {
        errno = cause;
        rk_error_set_errno(error, "the connection failed");
    }
}
