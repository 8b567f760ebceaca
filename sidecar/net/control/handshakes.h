/* The accepted control links that are not open yet. A client can make OpenSSL hold about 200 KiB
 * for a handshake, so few are under way at once. But all workers may dial a new leader together. So
 * those that ask for the job's server name are counted apart, and wait their turn as bare sockets.
 * Anybody can replay that name, so turns go by address. */
#pragma once

#include "net/connection_limiter.h"
#include "net/control/websocket.h"
#include "net/tls.h"

/* Set the first two, and leave the rest zero. */
typedef struct {
    rk_server_name server_name;
    uint32_t workers;
    rk_connection_limiter waiting;
    rk_connection_limiter members;
    rk_connection_limiter others;
} rk_handshakes;

void rk_handshakes_free(rk_handshakes *handshakes);

/* Returns true if the link's handshake may begin, on `link->fd`. Otherwise it waits. Both functions
 * may end another link to make room. */
bool rk_handshakes_add(rk_handshakes *handshakes, rk_websocket *link);

/* A link that has waited and whose handshake may now begin, or NULL. */
rk_websocket *rk_handshakes_next(rk_handshakes *handshakes);

/* For a link that has opened or ended. */
void rk_handshakes_remove(rk_handshakes *handshakes, const rk_websocket *link);
