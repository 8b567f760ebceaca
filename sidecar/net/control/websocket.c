#include "net/control/websocket.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "net/control/control.h"

enum {
    OPEN_TIMEOUT_MS = 5000,
    HANG_UP_TIMEOUT_MS = 1000,
    MAX_QUEUED_BYTES = 8 * RK_MAX_CONTROL_MESSAGE,
    ENDED = 0 /* a deadline that is always due */
};

struct rk_queued_message {
    rk_queued_message *next;
    size_t length;
    uint8_t room[]; /* LWS_PRE bytes for the WebSocket header, then the message */
};

static size_t footprint(size_t length) {
    return sizeof(rk_queued_message) + LWS_PRE + length;
}

rk_websocket *rk_websocket_create(uint64_t number) {
    rk_websocket *link = rk_allocate(1, sizeof *link);
    link->number = number;
    link->fd = -1;
    link->deadline = rk_now_ms() + OPEN_TIMEOUT_MS;
    return link;
}

static void drop_first(rk_websocket *link) {
    rk_queued_message *message = link->first;
    link->first = message->next;
    link->queued_bytes -= footprint(message->length);
    free(message);
}

void rk_websocket_destroy(rk_websocket *link) {
    rk_close_if_open(&link->fd);
    while (link->first) {
        drop_first(link);
    }
    rk_buffer_free(&link->incoming);
    free(link);
}

void rk_websocket_end(rk_websocket *link) {
    link->deadline = ENDED;
    link->to_dial = false;
}

static void ask_to_write(rk_websocket *link) {
    if (link->open && link->wsi) {
        lws_callback_on_writable(link->wsi);
    }
}

void rk_websocket_opened(rk_websocket *link) {
    if (link->deadline != ENDED) {
        link->open = true;
        link->deadline = INT64_MAX;
        ask_to_write(link);
    }
}

static void end_for_excess(rk_websocket *link, const char *what, int limit) {
    rk_log(RK_WARN, "control_overflow", RK_FIELDS(RK_NUMBER("limit_bytes", limit)),
           "Closing a control link: %s is too large", what);
    rk_websocket_end(link);
}

void rk_websocket_queue(rk_websocket *link, const void *bytes, size_t length) {
    if (link->hung_up || link->deadline == ENDED) {
        return;
    }
    if (length > RK_MAX_CONTROL_MESSAGE) {
        end_for_excess(link, "a message to send", RK_MAX_CONTROL_MESSAGE);
        return;
    }
    if (link->queued_bytes + footprint(length) > MAX_QUEUED_BYTES) {
        end_for_excess(link, "its queue", MAX_QUEUED_BYTES);
        return;
    }
    rk_queued_message *message = rk_allocate(1, footprint(length));
    message->length = length;
    if (length > 0) {
        memcpy(message->room + LWS_PRE, bytes, length);
    }
    *(link->first ? &link->last->next : &link->first) = message;
    link->last = message;
    link->queued_bytes += footprint(length);
    ask_to_write(link);
}

void rk_websocket_hang_up(rk_websocket *link) {
    link->hung_up = true;
    if (!link->open) {
        rk_websocket_end(link);
    } else if (link->deadline == INT64_MAX) {
        link->deadline = rk_now_ms() + HANG_UP_TIMEOUT_MS;
        ask_to_write(link);
    }
}

bool rk_websocket_write(rk_websocket *link) {
    rk_queued_message *message = link->first;
    if (link->deadline == ENDED) {
        return true;
    }
    if (!message) {
        return !link->hung_up;
    }
    /* The library keeps what the socket does not take, and allows one write for each callback. */
    int written = lws_write(link->wsi, message->room + LWS_PRE, message->length, LWS_WRITE_BINARY);
    drop_first(link);
    if (link->first || link->hung_up) {
        ask_to_write(link);
    }
    return written >= 0;
}

bool rk_websocket_read(rk_websocket *link, const void *fragment, size_t length) {
    if (link->hung_up || link->deadline == ENDED) {
        return false;
    }
    if (length > RK_MAX_CONTROL_MESSAGE - link->incoming.length) {
        end_for_excess(link, "a message received", RK_MAX_CONTROL_MESSAGE);
        return false;
    }
    rk_put_bytes(&link->incoming, fragment, length);
    return lws_is_final_fragment(link->wsi) && lws_remaining_packet_payload(link->wsi) == 0;
}
