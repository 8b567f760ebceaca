#include "engine/socket_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif

reknit_status rk_socket_server_open(rk_socket_server *server, const char *directory,
                                    uint32_t processes, rk_error *error) {
    server->client_count = RK_OTHER_CLIENTS + 2 * processes;
    for (size_t i = 0; i < server->client_count; i++) {
        server->clients[i].fd = -1;
    }
    return rk_channel_listen(directory, &server->listener, error);
}

size_t rk_socket_server_descriptors(const rk_socket_server *server, struct pollfd *fds) {
    fds[0] = (struct pollfd){server->listener, POLLIN, 0};
    for (size_t i = 0; i < server->client_count; i++) {
        fds[1 + i] = (struct pollfd){server->clients[i].fd, POLLIN, 0};
    }
    return 1 + server->client_count;
}

static void close_descriptors(rk_packet *packet) {
    for (; packet->fd_count > 0; packet->fd_count--) {
        close(packet->fds[packet->fd_count - 1]);
    }
}

void rk_socket_client_close(rk_socket_client *client) {
    if (client->waiting) {
        close_descriptors(&client->packet);
    }
    client->is_trainer = false;
    close(client->fd);
    client->fd = -1;
    client->waiting = false;
}

int rk_socket_client_open_pidfd(const rk_socket_client *client) {
    int pidfd = -1;
    socklen_t size = sizeof pidfd;
    return getsockopt(client->fd, SOL_SOCKET, SO_PEERPIDFD, &pidfd, &size) == 0 ? pidfd : -1;
}

bool rk_socket_client_receive(rk_socket_client *client) {
    rk_packet *packet = &client->packet;
    rk_error error;
    if (client->waiting) {
        return false; /* it has hung up, or sent a second request before the reply to its first */
    }
    reknit_status status = rk_channel_receive(client->fd, packet, &error);
    if (status == REKNIT_MISMATCH) {
        rk_log(RK_ERROR, "peer_refused", NULL, "A trainer was refused: %s.", error.text);
        /* Our version, in any packet, lets the other side name both. */
        *packet = (rk_packet){.kind = RK_PACKET_JOIN, .status = status};
        status = rk_socket_client_reply(client) ? status : REKNIT_SYSTEM;
    }
    if (status != REKNIT_OK) {
        return false;
    }
    if (packet->kind != RK_PACKET_RELAY) {
        close_descriptors(packet);
    }
    packet->status = REKNIT_OK;
    client->waiting = true;
    return true;
}

bool rk_socket_client_reply(rk_socket_client *client) {
    rk_packet *packet = &client->packet;
    client->waiting = false;
    if (packet->kind == RK_PACKET_RELAY) {
        close_descriptors(packet);
    }
    rk_error error;
    bool sent = rk_channel_send(client->fd, packet, &error) == REKNIT_OK;
    if (packet->kind == RK_PACKET_STATUS || packet->kind == RK_PACKET_EXITED) {
        close_descriptors(packet);
    }
    return sent;
}

/* With every place taken, connections that have asked nothing make way in turn. */
static rk_socket_client *free_client(rk_socket_server *server) {
    for (size_t i = 0; i < server->client_count; i++) {
        if (server->clients[i].fd < 0) {
            return &server->clients[i];
        }
    }
    for (size_t tries = 0; tries < server->client_count; tries++) {
        rk_socket_client *client = &server->clients[server->next_to_drop++ % server->client_count];
        if (!client->is_trainer && !client->waiting) {
            rk_socket_client_close(client);
            return client;
        }
    }
    return NULL;
}

void rk_socket_server_accept(rk_socket_server *server) {
    int fd = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        return;
    }
    rk_socket_client *client = free_client(server);
    if (client) {
        client->fd = fd;
    } else {
        close(fd);
    }
}
