/* Connections that have proved nothing, of which a server holds only so many. The address that has
 * the most gives way first, so strangers push out each other and not a caller from elsewhere. */
#pragma once

#include "net/socket.h"

typedef struct {
    void *connection;
    struct in6_addr host;
    size_t kin; /* guests from this host, itself included */
} rk_limited_connection;

/* {0} is an empty one. */
typedef struct {
    rk_limited_connection *guests; /* oldest first */
    size_t count;
    size_t capacity;
} rk_connection_limiter;

void rk_limiter_free(rk_connection_limiter *limiter);

/* `fd` is the connection's socket. Returns the connection that the caller must close to stay within
 * `limit`, which has then left, or NULL. */
void *rk_limiter_add(rk_connection_limiter *limiter, void *connection, int fd, size_t limit);

/* Ignores a connection that is not there. */
void rk_limiter_remove(rk_connection_limiter *limiter, const void *connection);
