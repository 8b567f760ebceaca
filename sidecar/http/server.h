/* Serves routes over plain HTTP with libwebsockets, on one thread. A connection carries one
 * request. Each listener holds a bounded number of them, and idle ones keep nobody out. */
#pragma once

#include "http/routes.h"

typedef struct rk_http_server rk_http_server;

/* Listens on `host` and, if the routes have a page, on 127.0.0.1. Port 0 means any. */
REKNIT_MUST_USE reknit_status rk_http_server_open(const rk_http_routes *routes, const char *host,
                                                  uint16_t port, rk_http_server **server,
                                                  rk_error *error);
uint16_t rk_http_server_port(const rk_http_server *server);

/* A thread's function, which takes an rk_http_server and never returns. */
void *rk_http_server_serve(void *server);
