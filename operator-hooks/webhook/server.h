/* The webhook's HTTPS server, on a thread of its own: POST /admit and GET /healthz. */
#pragma once

#include "webhook/admission.h"

enum {
    /* A review holds up to two objects, and the API server accepts 3 MiB for each. */
    RK_MAX_REVIEW_SIZE = 8 << 20
};

#define RK_REVIEW_LIMITS ((rk_json_limits){.depth = 64, .values = 100000, .members = 4096})

typedef struct {
    const char *address; /* NULL: all */
    uint16_t port;       /* 0: any */
    const char *tls_dir;
    rk_admission admission;
    const char *client_ca;   /* NULL: anybody may send reviews */
    const char *client_name; /* NULL: any that `client_ca` has signed */
    const char *account;     /* for admission's requests to the API; NULL if it makes none */
} rk_server_options;

typedef struct rk_server rk_server;

REKNIT_MUST_USE reknit_status rk_server_start(const rk_server_options *options, rk_server **server,
                                              rk_error *error);
int rk_server_port(const rk_server *server);

/* Accepts NULL. */
void rk_server_stop(rk_server *server);
