#include "net/connection_limiter.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void rk_limiter_free(rk_connection_limiter *limiter) {
    free(limiter->entries);
    *limiter = (rk_connection_limiter){0};
}

/* Zero for a client that has gone already. */
static struct in6_addr host_of(int fd) {
    rk_address peer = {.length = sizeof peer.v6};
    struct in6_addr host = {0};
    if (getpeername(fd, &peer.any, &peer.length) != 0) {
        return host;
    }
    if (peer.any.sa_family == AF_INET6) {
        return peer.v6.sin6_addr;
    }
    memcpy(&host, &peer.v4.sin_addr, sizeof peer.v4.sin_addr);
    return host;
}

bool rk_limiter_same_host(const rk_limited_connection *a, const rk_limited_connection *b) {
    return memcmp(a->host.s6_addr, b->host.s6_addr, sizeof a->host.s6_addr) == 0;
}

static void *remove_at(rk_connection_limiter *limiter, size_t index) {
    rk_limited_connection removed = limiter->entries[index];
    limiter->count--;
    memmove(limiter->entries + index, limiter->entries + index + 1,
            (limiter->count - index) * sizeof removed);
    for (size_t i = 0; i < limiter->count; i++) {
        limiter->entries[i].from_host -= rk_limiter_same_host(&limiter->entries[i], &removed);
    }
    return removed.connection;
}

static const rk_limited_connection *oldest_with(const rk_connection_limiter *limiter, bool most) {
    const rk_limited_connection *found = NULL;
    for (size_t i = 0; i < limiter->count; i++) {
        const rk_limited_connection *entry = &limiter->entries[i];
        if (!found ||
            (most ? entry->from_host > found->from_host : entry->from_host < found->from_host)) {
            found = entry;
        }
    }
    return found;
}

const rk_limited_connection *rk_limiter_most_crowded(const rk_connection_limiter *limiter) {
    return oldest_with(limiter, true);
}

const rk_limited_connection *rk_limiter_least_crowded(const rk_connection_limiter *limiter) {
    return oldest_with(limiter, false);
}

void *rk_limiter_add(rk_connection_limiter *limiter, void *connection, int fd, size_t limit) {
    rk_limited_connection added = {.connection = connection, .host = host_of(fd), .from_host = 1};
    limiter->entries =
        rk_grow(limiter->entries, &limiter->capacity, limiter->count + 1, sizeof added);
    for (size_t i = 0; i < limiter->count; i++) {
        rk_limited_connection *other = &limiter->entries[i];
        if (rk_limiter_same_host(other, &added)) {
            added.from_host = ++other->from_host;
        }
    }
    limiter->entries[limiter->count++] = added;
    return limiter->count > limit
               ? remove_at(limiter, (size_t)(rk_limiter_most_crowded(limiter) - limiter->entries))
               : NULL;
}

void rk_limiter_remove(rk_connection_limiter *limiter, const void *connection) {
    for (size_t i = 0; i < limiter->count; i++) {
        if (limiter->entries[i].connection == connection) {
            remove_at(limiter, i);
            return;
        }
    }
}
