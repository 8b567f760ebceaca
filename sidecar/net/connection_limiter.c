#include "net/connection_limiter.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void rk_limiter_free(rk_connection_limiter *limiter) {
    free(limiter->guests);
    *limiter = (rk_connection_limiter){0};
}

/* Zero for a caller that has gone already. */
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

static bool are_kin(const rk_limited_connection *a, const rk_limited_connection *b) {
    return memcmp(a->host.s6_addr, b->host.s6_addr, sizeof a->host.s6_addr) == 0;
}

static void *remove_at(rk_connection_limiter *limiter, size_t index) {
    rk_limited_connection leaving = limiter->guests[index];
    limiter->count--;
    memmove(limiter->guests + index, limiter->guests + index + 1,
            (limiter->count - index) * sizeof leaving);
    for (size_t i = 0; i < limiter->count; i++) {
        limiter->guests[i].kin -= are_kin(&limiter->guests[i], &leaving);
    }
    return leaving.connection;
}

void *rk_limiter_add(rk_connection_limiter *limiter, void *connection, int fd, size_t limit) {
    rk_limited_connection guest = {.connection = connection, .host = host_of(fd), .kin = 1};
    limiter->guests =
        rk_grow(limiter->guests, &limiter->capacity, limiter->count + 1, sizeof guest);
    size_t first_to_go = 0;
    for (size_t i = 0; i < limiter->count; i++) {
        rk_limited_connection *other = &limiter->guests[i];
        if (are_kin(other, &guest)) {
            guest.kin = ++other->kin;
        }
        first_to_go = other->kin > limiter->guests[first_to_go].kin ? i : first_to_go;
    }
    limiter->guests[limiter->count++] = guest;
    return limiter->count > limit ? remove_at(limiter, first_to_go) : NULL;
}

void rk_limiter_remove(rk_connection_limiter *limiter, const void *connection) {
    for (size_t i = 0; i < limiter->count; i++) {
        if (limiter->guests[i].connection == connection) {
            remove_at(limiter, i);
            return;
        }
    }
}
