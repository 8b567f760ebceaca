#include "net/data/receiver.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/memory.h"
#include "net/socket.h"

rk_receiver *rk_receiver_create(int fd, uint64_t epoch) {
    rk_receiver *receiver = rk_allocate(1, sizeof *receiver);
    receiver->fd = fd;
    receiver->epoch = epoch;
    return receiver;
}

void rk_receiver_destroy(rk_receiver *receiver) {
    free(receiver);
}

reknit_status rk_receiver_notice(rk_receiver *receiver, uint32_t events, rk_error *error) {
    receiver->readable = true;
    if (events & (EPOLLERR | EPOLLHUP | EPOLLRDHUP)) {
        rk_error_set_link_ended(error, rk_socket_error(receiver->fd));
        return REKNIT_UNAVAILABLE;
    }
    return REKNIT_OK;
}

static const uint8_t *take_ahead(rk_receiver *receiver, size_t length) {
    const uint8_t *taken = receiver->ahead + receiver->ahead_start;
    receiver->ahead_start += length;
    receiver->ahead_length -= length;
    return taken;
}

/* One read: payload into `place`, and what follows it into the read-ahead buffer. Returns false if
 * the link has failed. */
static bool read_more(rk_receiver *receiver, struct iovec place, rk_error *error) {
    if (!receiver->readable || receiver->ended) {
        return true;
    }
    memmove(receiver->ahead, receiver->ahead + receiver->ahead_start, receiver->ahead_length);
    receiver->ahead_start = 0;
    struct iovec parts[] = {
        place,
        {receiver->ahead + receiver->ahead_length, RK_READ_AHEAD_SIZE - receiver->ahead_length},
    };
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = RK_COUNT(parts)};
    ssize_t result = recvmsg(receiver->fd, &message, 0);
    if (result == 0 || (result < 0 && !rk_socket_would_block())) {
        rk_error_set_link_ended(error, result == 0 ? 0 : errno);
        receiver->ended = true;
        return false;
    }
    size_t length = result < 0 ? 0 : (size_t)result;
    size_t placed = RK_MIN(length, place.iov_len);
    receiver->received += placed;
    receiver->ahead_length += length - placed;
    /* A short read has emptied the socket, so the next byte brings an event. */
    receiver->readable = length == parts[0].iov_len + parts[1].iov_len;
    return true;
}

rk_flow rk_receiver_peek(rk_receiver *receiver, rk_error *error) {
    if (receiver->has_frame) {
        return RK_FLOW_DONE;
    }
    if (receiver->ahead_length < RK_FRAME_HEADER_SIZE &&
        !read_more(receiver, (struct iovec){0}, error)) {
        return RK_FLOW_FAILED;
    }
    if (receiver->ahead_length < RK_FRAME_HEADER_SIZE) {
        return RK_FLOW_BLOCKED;
    }
    rk_reader header =
        rk_reader_of(take_ahead(receiver, RK_FRAME_HEADER_SIZE), RK_FRAME_HEADER_SIZE);
    uint64_t epoch = 0;
    rk_get_frame(&header, &epoch, &receiver->frame);
    RK_ASSERT(rk_reader_done(&header));
    if (epoch != receiver->epoch) {
        rk_error_set(error, "a frame of epoch %" PRIu64 " came in epoch %" PRIu64, epoch,
                     receiver->epoch);
        receiver->ended = true;
        receiver->ahead_length = 0;
        return RK_FLOW_FAILED;
    }
    receiver->has_frame = true;
    receiver->received = 0;
    return RK_FLOW_DONE;
}

static uint64_t missing(const rk_receiver *receiver) {
    return receiver->frame.length - receiver->received;
}

/* A sender resets its links before it takes back the pages that it lent. On one host those can
 * still be read afterwards, by a member that has yet to learn that it was evicted. */
static bool may_be_overwritten(const rk_receiver *receiver) {
    struct pollfd link = {.fd = receiver->fd};
    return receiver->frame.length >= RK_MIN_ZERO_COPY && poll(&link, 1, 0) > 0;
}

rk_flow rk_receiver_receive(rk_receiver *receiver, uint8_t *payload, rk_error *error) {
    RK_ASSERT(receiver->has_frame);
    size_t early = RK_MIN(missing(receiver), receiver->ahead_length);
    if (early > 0) {
        memcpy(payload + receiver->received, take_ahead(receiver, early), early);
        receiver->received += early;
    }
    if (missing(receiver) > 0) {
        struct iovec place = {payload + receiver->received,
                              RK_MIN(missing(receiver), RK_FLOW_LIMIT)};
        if (!read_more(receiver, place, error)) {
            return RK_FLOW_FAILED;
        }
    }
    if (missing(receiver) == 0 && may_be_overwritten(receiver)) {
        rk_error_set_link_ended(error, ECONNRESET);
        return RK_FLOW_FAILED;
    }
    if (missing(receiver) == 0) {
        receiver->has_frame = false;
        return RK_FLOW_DONE;
    }
    bool more_now = receiver->ahead_length > 0 || (receiver->readable && !receiver->ended);
    return more_now ? RK_FLOW_YIELDED : RK_FLOW_BLOCKED;
}
