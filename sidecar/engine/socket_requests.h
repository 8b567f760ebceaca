/* Answers what comes by the socket: a trainer's init, growth and relays, reknit-exec's report of an
 * exit, a notice, and `reknit status`. */
#pragma once

#include "engine/drain.h"
#include "engine/status.h"

typedef struct {
    rk_socket_server *server;
    rk_local_ranks *ranks;
    rk_drain *drain;
    const rk_world_call *call;
    const rk_status_sources *status;
    rk_events *events;
} rk_requests;

/* Shortens a poll's timeout to when an answer falls due. */
int64_t rk_requests_timeout(const rk_requests *requests, int64_t timeout_ms);

/* Takes what has arrived on the server's descriptors, and answers what can be answered by now. */
void rk_requests_service(const rk_requests *requests, const struct pollfd *fds);
