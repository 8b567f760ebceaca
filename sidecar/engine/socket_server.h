/* The connections to the sidecar's Unix socket. It reads requests and writes replies;
 * socket_requests.c says what they are. */
#pragma once

#include <poll.h>

#include "base/signature.h"
#include "shm/channel.h"

/* Each process has its own connection, and may have reknit-exec's about its last exit. */
enum {
    RK_OTHER_CLIENTS = 14,
    RK_MAX_CLIENTS = RK_OTHER_CLIENTS + 2 * RK_MAX_PROCESSES
};

typedef struct {
    int fd;          /* -1 if there is none */
    bool is_trainer; /* it has called init, so it never makes way for another */
    bool waiting;    /* for the reply to `packet`, which is made in its place */
    rk_packet packet;
} rk_socket_client;

typedef struct {
    int listener;
    rk_socket_client clients[RK_MAX_CLIENTS];
    size_t client_count;
    size_t next_to_drop;
} rk_socket_server;

REKNIT_MUST_USE reknit_status rk_socket_server_open(rk_socket_server *server, const char *directory,
                                                    uint32_t processes, rk_error *error);

/* The listener's, and then each client's. Returns how many they are. */
size_t rk_socket_server_descriptors(const rk_socket_server *server, struct pollfd *fds);

void rk_socket_server_accept(rk_socket_server *server);

/* These two return false if the connection is of no more use. The caller then closes it. */
REKNIT_MUST_USE bool rk_socket_client_receive(rk_socket_client *client);
REKNIT_MUST_USE bool rk_socket_client_reply(rk_socket_client *client);

/* Of the process that has connected; -1 before Linux 6.5. */
int rk_socket_client_open_pidfd(const rk_socket_client *client);

void rk_socket_client_close(rk_socket_client *client);
