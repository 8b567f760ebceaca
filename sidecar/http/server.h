/* Serves a site over plain HTTP, on one thread. Each of its two listeners has a fixed number of
 * places, and a new caller takes that of the oldest, so idle connections keep nobody out. */
#pragma once

#include "http/routes.h"

typedef struct rk_http_server rk_http_server;

/* Listens on `host` and, if the site has a page, on 127.0.0.1. Port 0 means any. */
REKNIT_MUST_USE reknit_status rk_http_server_open(const rk_http_routes *site, const char *host,
                                                  uint16_t port, rk_http_server **web,
                                                  rk_error *error);
uint16_t rk_http_server_port(const rk_http_server *web);

/* A thread's function, which takes an rk_http_server and never returns. */
void *rk_http_server_serve(void *argument);
