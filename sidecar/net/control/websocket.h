/* One control link's WebSocket: its state, its queue, and the message that it is putting together.
 * Nothing here closes a connection or calls a handler, so it is safe inside any callback. */
#pragma once

#include <libwebsockets.h>

#include "base/buffer.h"
#include "net/socket.h"

typedef struct rk_queued_message rk_queued_message;

typedef struct {
    uint64_t number;
    char host[INET6_ADDRSTRLEN]; /* with `port`, where a dialled link goes */
    uint16_t port;
    bool accepted;
    int fd;             /* of an accepted link, until its handshake begins; otherwise -1 */
    int64_t counted_at; /* see handshakes.h */
    bool to_dial;
    bool open;        /* the handshakes are done */
    bool hung_up;     /* its owner has closed it, and gets no more callbacks for it */
    struct lws *wsi;  /* NULL before the dial, and once the connection is gone */
    int64_t deadline; /* when the connection is to be cut, or INT64_MAX */

    rk_queued_message *first;
    rk_queued_message *last;
    size_t queued_bytes;
    rk_buffer incoming;
} rk_websocket;

/* It has a few seconds to open. */
rk_websocket *rk_websocket_create(uint64_t number);
void rk_websocket_destroy(rk_websocket *link);

void rk_websocket_opened(rk_websocket *link);

/* Ends the link if the message or the queue is too large. */
void rk_websocket_queue(rk_websocket *link, const void *bytes, size_t length);
void rk_websocket_hang_up(rk_websocket *link);

/* Makes the deadline due, and stops all traffic until then. */
void rk_websocket_end(rk_websocket *link);

/* For when the connection is writable. False if it is now to be closed. */
bool rk_websocket_write(rk_websocket *link);

/* Adds a fragment. True if `incoming` is then a whole message, which the caller clears. */
bool rk_websocket_read(rk_websocket *link, const void *fragment, size_t length);
