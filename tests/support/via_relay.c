/* Preloaded into a sidecar, this sends its data links through the relay of relay.py, which listens
 * on loopback at $RELAY_PORT. The relay is first told the address that was dialled. */
#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved. */
__attribute__((visibility("default"))) int connect(int fd, __CONST_SOCKADDR_ARG address,
                                                   socklen_t length) {
    char thread[16] = "";
    const char *port = getenv("RELAY_PORT");
    prctl(PR_GET_NAME, thread);
    if (!port || strcmp(thread, "data") != 0) {
        return (int)syscall(SYS_connect, fd, address.__sockaddr__, length);
    }
    struct sockaddr_in relay = {.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)strtol(port, NULL, 10)),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    syscall(SYS_connect, fd, &relay, sizeof relay);
    poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
    return write(fd, address.__sockaddr__, length) == (ssize_t)length ? 0 : -1;
}
