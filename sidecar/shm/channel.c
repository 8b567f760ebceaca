#include "shm/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/buffer.h"

#define UNFINISHED_NAME RK_SOCKET_NAME ".new"

enum {
    MAX_PACKET = RK_ENVIRONMENT_SIZE + 64
};

typedef union {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(RK_MAX_FDS * sizeof(int))];
} descriptor_space;

typedef bool (*socket_action)(int fd, const char *directory, int directory_fd);

/* A path too long for an address goes through the directory's descriptor. */
static struct sockaddr_un address_of(const char *directory, int directory_fd, const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", directory, name);
    if ((size_t)length >= sizeof address.sun_path) {
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", directory_fd,
                 name);
    }
    return address;
}

/* The socket takes its name last, so that nobody finds it before it accepts them. */
static bool listen_in(int fd, const char *directory, int directory_fd) {
    struct sockaddr_un address = address_of(directory, directory_fd, UNFINISHED_NAME);
    unlinkat(directory_fd, UNFINISHED_NAME, 0);
    return bind(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
           fchmodat(directory_fd, UNFINISHED_NAME, 0666, 0) == 0 && listen(fd, SOMAXCONN) == 0 &&
           renameat(directory_fd, UNFINISHED_NAME, directory_fd, RK_SOCKET_NAME) == 0;
}

static bool connect_in(int fd, const char *directory, int directory_fd) {
    struct sockaddr_un address = address_of(directory, directory_fd, RK_SOCKET_NAME);
    return TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof address)) == 0;
}

/* Returns -1 with errno set if any step fails. */
static int open_socket(const char *directory, int flags, socket_action action) {
    int directory_fd = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory_fd < 0) {
        return -1;
    }
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0);
    bool done = fd >= 0 && action(fd, directory, directory_fd);
    int cause = errno;
    if (!done && fd >= 0) {
        close(fd);
    }
    close(directory_fd);
    errno = cause;
    return done ? fd : -1;
}

reknit_status rk_channel_listen(const char *directory, int *fd, rk_error *error) {
    *fd = open_socket(directory, SOCK_NONBLOCK, listen_in);
    if (*fd < 0) {
        return RK_FAIL_ERRNO(error, "cannot listen at %s/" RK_SOCKET_NAME, directory);
    }
    return REKNIT_OK;
}

reknit_status rk_channel_connect(const char *directory, int *fd, rk_error *error) {
    *fd = open_socket(directory, 0, connect_in);
    if (*fd >= 0) {
        return REKNIT_OK;
    }
    if (errno == ENOENT || errno == ENOTDIR || errno == ECONNREFUSED) {
        return RK_FAIL(error, REKNIT_UNAVAILABLE, "no sidecar listens at %s/" RK_SOCKET_NAME,
                       directory);
    }
    return RK_FAIL_ERRNO(error, "cannot connect to %s/" RK_SOCKET_NAME, directory);
}

static reknit_status gone(rk_error *error) {
    return RK_FAIL(error, REKNIT_UNAVAILABLE, "the other side closed the sidecar's socket");
}

/* The version comes first in every version. */
static void encode(rk_buffer *wire, const rk_packet *packet) {
    rk_put_u32(wire, RK_SHM_VERSION);
    rk_put_u32(wire, packet->kind);
    rk_put_u32(wire, packet->status);
    rk_put_u32(wire, packet->rank);
    rk_put_u32(wire, packet->size);
    rk_put_u32(wire, packet->processes);
    rk_put_u64(wire, packet->value);
    rk_put_string(wire, packet->text);
}

static reknit_status decode(rk_reader reader, rk_packet *packet, rk_error *error) {
    uint32_t version = rk_get_u32(&reader);
    if (!reader.failed && version != RK_SHM_VERSION) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "the library and the sidecar come from different releases: Reknit %s here "
                       "speaks version %d, and the other side version %" PRIu32
                       ". Use the same release of Reknit for the trainer and for its sidecar",
                       REKNIT_VERSION, RK_SHM_VERSION, version);
    }
    packet->kind = rk_get_below(&reader, RK_PACKET_KINDS);
    packet->status = rk_get_below(&reader, REKNIT_SYSTEM + 1);
    packet->rank = rk_get_u32(&reader);
    packet->size = rk_get_u32(&reader);
    packet->processes = rk_get_u32(&reader);
    packet->value = rk_get_u64(&reader);
    rk_get_string(&reader, packet->text, sizeof packet->text);
    if (!rk_reader_done(&reader)) {
        return RK_FAIL(error, REKNIT_INVALID, "a packet on the sidecar's socket is malformed");
    }
    return REKNIT_OK;
}

static void attach_descriptors(struct msghdr *message, descriptor_space *space,
                               const rk_packet *packet) {
    size_t length = packet->fd_count * sizeof(int);
    message->msg_control = space->bytes;
    message->msg_controllen = CMSG_SPACE(length);
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(length);
    memcpy(CMSG_DATA(header), packet->fds, length);
}

/* The kernel has closed any that did not fit in a descriptor_space. */
static void detach_descriptors(struct msghdr *message, rk_packet *packet) {
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        size_t length = RK_MIN(header->cmsg_len - CMSG_LEN(0), sizeof packet->fds);
        memcpy(packet->fds, CMSG_DATA(header), length);
        packet->fd_count = (uint32_t)(length / sizeof(int));
    }
}

reknit_status rk_channel_send(int fd, const rk_packet *packet, rk_error *error) {
    RK_ASSERT(packet->fd_count <= RK_MAX_FDS);
    uint8_t room[MAX_PACKET]; /* not from the heap, as a handler of a crash sends too */
    _Static_assert(sizeof packet->text + 64 <= sizeof room, "the buffer never has to grow");
    rk_buffer wire = {.data = room, .capacity = sizeof room};
    encode(&wire, packet);
    struct iovec part = {wire.data, wire.length};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    descriptor_space space = {.bytes = {0}};
    if (packet->fd_count > 0) {
        attach_descriptors(&message, &space, packet);
    }
    ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(fd, &message, MSG_NOSIGNAL));
    if (sent >= 0) {
        return REKNIT_OK;
    }
    if (errno == EPIPE || errno == ECONNRESET) {
        return gone(error);
    }
    return RK_FAIL_ERRNO(error, "cannot write to the sidecar's socket");
}

reknit_status rk_channel_receive(int fd, rk_packet *packet, rk_error *error) {
    *packet = (rk_packet){0};
    uint8_t wire[MAX_PACKET];
    descriptor_space space;
    struct iovec part = {wire, sizeof wire};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    ssize_t length;
    do { /* A reset is reported once, ahead of the packets that were sent before it. */
        length = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    } while (length < 0 && (errno == EINTR || errno == ECONNRESET));
    if (length < 0) {
        return RK_FAIL_ERRNO(error, "cannot read from the sidecar's socket");
    }
    detach_descriptors(&message, packet);
    reknit_status status =
        length == 0 ? gone(error) : decode(rk_reader_of(wire, (size_t)length), packet, error);
    if (status == REKNIT_OK && (message.msg_flags & MSG_CTRUNC)) {
        status = RK_FAIL(error, REKNIT_INVALID,
                         "a packet's descriptors were lost: it has too many, or this process has");
    }
    while (status != REKNIT_OK && packet->fd_count > 0) {
        close(packet->fds[--packet->fd_count]);
    }
    return status;
}
