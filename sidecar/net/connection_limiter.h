/* Bounds the connections that a server holds for clients that it has not authenticated. Over the
 * limit, the oldest connection of the address that has the most is closed. So a flood from one
 * address displaces only itself, and idle connections keep nobody out. */
#pragma once

#include "net/socket.h"

typedef struct {
    void *connection;
    struct in6_addr host;
    size_t from_host; /* how many entries have this host, this one included */
} rk_limited_connection;

/* {0} is an empty one. */
typedef struct {
    rk_limited_connection *entries; /* oldest first */
    size_t count;
    size_t capacity;
} rk_connection_limiter;

void rk_limiter_free(rk_connection_limiter *limiter);

/* `fd` is the connection's socket. Returns NULL, or the connection that has been removed to stay
 * within `limit`, which the caller must close. That is never the new one. */
void *rk_limiter_add(rk_connection_limiter *limiter, void *connection, int fd, size_t limit);

/* Ignores a connection that is not there. */
void rk_limiter_remove(rk_connection_limiter *limiter, const void *connection);

/* The oldest connection of the address that has the most, or the fewest. NULL if there is none. */
const rk_limited_connection *rk_limiter_most_crowded(const rk_connection_limiter *limiter);
const rk_limited_connection *rk_limiter_least_crowded(const rk_connection_limiter *limiter);

bool rk_limiter_same_host(const rk_limited_connection *a, const rk_limited_connection *b);
