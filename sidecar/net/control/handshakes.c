#include "net/control/handshakes.h"

#include "base/clock.h"
#include "net/control/control.h"

enum {
    STALLED_MS = 1000,
    /* The kernel's buffers count against the container too, and a member sends nothing while it
     * waits. */
    WAITING_BUFFER_SIZE = 2048,
    OPEN_BUFFER_SIZE = 128 * 1024,
};

void rk_handshakes_free(rk_handshakes *handshakes) {
    rk_limiter_free(&handshakes->waiting);
    rk_limiter_free(&handshakes->members);
    rk_limiter_free(&handshakes->others);
}

static void add_within(rk_connection_limiter *limiter, rk_websocket *link, size_t limit) {
    link->counted_at = rk_now_ms();
    rk_websocket *excess = rk_limiter_add(limiter, link, link->fd, limit);
    if (excess) {
        rk_websocket_end(excess);
    }
}

bool rk_handshakes_add(rk_handshakes *handshakes, rk_websocket *link) {
    if (!rk_tls_asks_for(link->fd, &handshakes->server_name)) {
        add_within(&handshakes->others, link, RK_MAX_HANDSHAKES);
        return true;
    }
    if (handshakes->members.count < RK_MAX_HANDSHAKES && handshakes->waiting.count == 0) {
        add_within(&handshakes->members, link, RK_MAX_HANDSHAKES);
        return true;
    }
    rk_socket_set_receive_buffer(link->fd, WAITING_BUFFER_SIZE);
    add_within(&handshakes->waiting, link, RK_MAX_HANDSHAKES + 2 * (size_t)handshakes->workers);
    return false;
}

rk_websocket *rk_handshakes_next(rk_handshakes *handshakes) {
    const rk_limited_connection *next = rk_limiter_least_crowded(&handshakes->waiting);
    if (!next) {
        return NULL;
    }
    if (handshakes->members.count == RK_MAX_HANDSHAKES) {
        const rk_limited_connection *oldest = rk_limiter_most_crowded(&handshakes->members);
        rk_websocket *stalled = oldest->connection;
        if (rk_limiter_same_host(next, oldest) || rk_now_ms() < stalled->counted_at + STALLED_MS) {
            return NULL;
        }
        rk_limiter_remove(&handshakes->members, stalled);
        rk_websocket_end(stalled);
    }
    rk_websocket *link = next->connection;
    rk_limiter_remove(&handshakes->waiting, link);
    rk_socket_set_receive_buffer(link->fd, OPEN_BUFFER_SIZE);
    add_within(&handshakes->members, link, RK_MAX_HANDSHAKES);
    return link;
}

void rk_handshakes_remove(rk_handshakes *handshakes, const rk_websocket *link) {
    rk_limiter_remove(&handshakes->waiting, link);
    rk_limiter_remove(&handshakes->members, link);
    rk_limiter_remove(&handshakes->others, link);
}
