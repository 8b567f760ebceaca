/* A library to preload, with which a socket gives no pidfd of its peer, as before Linux 6.5. */
#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    PEER_PIDFD = 77
};

int getsockopt(int fd, int level, int optname, void *optval, socklen_t *optlen) {
    if (level == SOL_SOCKET && optname == PEER_PIDFD) {
        fputs("no pidfd\n", stderr);
        errno = ENOPROTOOPT;
        return -1;
    }
    return (int)syscall(SYS_getsockopt, fd, level, optname, optval, optlen);
}
