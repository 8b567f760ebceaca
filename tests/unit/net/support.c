#include "support.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "base/memory.h"
#include "net/socket.h"

uint8_t *pattern_of(size_t length, unsigned seed) {
    uint8_t *bytes = rk_allocate(length + 1, 1);
    for (size_t i = 0; i < length; i++) {
        bytes[i] = (uint8_t)((i + seed) % 251);
    }
    return bytes;
}

static int blocking_socket(uint16_t port, rk_address *address) {
    ASSERT_OK(rk_address_parse(LOOPBACK, port, address, &error));
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    RK_ASSERT(fd >= 0);
    return fd;
}

uint16_t refusing_port(int *holder) {
    rk_address address;
    *holder = blocking_socket(0, &address);
    cr_assert_eq(bind(*holder, &address.any, address.length), 0);
    cr_assert_eq(getsockname(*holder, &address.any, &address.length), 0);
    return ntohs(address.v4.sin_port);
}

int connect_to(uint16_t port) {
    rk_address address;
    int fd = blocking_socket(port, &address);
    cr_assert_eq(connect(fd, &address.any, address.length), 0);
    return fd;
}

bool is_readable(int fd, int timeout_ms) {
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    return poll(&watched, 1, timeout_ms) == 1;
}

bool is_closed(int fd) {
    uint8_t ignored[4096];
    ssize_t received = recv(fd, ignored, sizeof ignored, MSG_DONTWAIT);
    return received == 0 || (received < 0 && !rk_socket_would_block());
}

void skip_without_ipv6(void) {
    rk_listener listener;
    rk_error error;
    if (rk_listener_open(&listener, LOOPBACK_V6, 0, &error) != REKNIT_OK) {
        cr_skip_test("%s", error.text);
    }
    rk_listener_close(&listener);
}

/* libwebsockets 4.3 watches routes through one, and offers no way to make it close on exec. */
static bool is_netlink(int fd) {
    int domain = 0;
    socklen_t length = sizeof domain;
    return getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &length) == 0 && domain == AF_NETLINK;
}

int count_descriptors(int *inheritable) {
    int count = 0;
    *inheritable = 0;
    for (int fd = 0; fd < 1024; fd++) {
        int flags = fcntl(fd, F_GETFD);
        count += flags >= 0;
        *inheritable += flags >= 0 && !(flags & FD_CLOEXEC) && !is_netlink(fd);
    }
    return count;
}
