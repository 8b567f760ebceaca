/* Handing the sidecar a socket to relay. */
#include <sys/socket.h>

#include "client/completion.h"

static bool is_connected_stream(int fd) {
    int type = 0;
    socklen_t type_size = sizeof type;
    struct sockaddr_storage address;
    socklen_t address_size = sizeof address;
    return getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) == 0 && type == SOCK_STREAM &&
           getpeername(fd, (struct sockaddr *)&address, &address_size) == 0;
}

static reknit_status relay(reknit_world *world, int fd, int peer) {
    rk_world_collect(world);
    RK_TRY(rk_world_check_open(world));
    RK_TRY(rk_world_check_fixed(world, "a relay"));
    if (peer < 0 || peer >= world->size || peer == world->rank) {
        return RK_FAIL(&world->error, REKNIT_INVALID,
                       "relay: peer %d is not another rank from 0 to %d", peer, world->size - 1);
    }
    if (!is_connected_stream(fd)) {
        return RK_FAIL(&world->error, REKNIT_INVALID,
                       "relay: descriptor %d is not a connected stream socket", fd);
    }
    rk_packet packet = {
        .kind = RK_PACKET_RELAY, .rank = (uint32_t)peer, .fds = {fd}, .fd_count = 1};
    return rk_world_request(world, &packet);
}

reknit_status reknit_relay(int fd, int peer, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, relay(world, fd, peer));
}
