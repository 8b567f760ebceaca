#include "net/data/receiver.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/memory.h"
#include "net/socket.h"

rk_receiver *rk_receiver_create(int fd, uint64_t epoch, rk_tls_stream *tls) {
    rk_receiver *receiver = rk_allocate(1, sizeof *receiver);
    receiver->fd = fd;
    receiver->epoch = epoch;
    receiver->tls = tls;
    return receiver;
}

void rk_receiver_destroy(rk_receiver *receiver) {
    rk_tls_stream_destroy(receiver->tls);
    free(receiver);
}

reknit_status rk_receiver_on_events(rk_receiver *receiver, uint32_t events, rk_error *error) {
    receiver->readable = true;
    /* Here, as the sender's time runs out whether or not anybody asks for its frames. */
    if (receiver->tls && !receiver->ended &&
        rk_tls_stream_handshake(receiver->tls, error) == RK_FLOW_FAILED) {
        receiver->ended = true;
        return REKNIT_UNAVAILABLE;
    }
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

/* One read: payload into `target`, and what follows it into the read-ahead buffer. */
static bool read_plain(rk_receiver *receiver, struct iovec target, rk_error *error) {
    /* Large frames come in runs, and what is read ahead of one is copied twice. */
    bool was_large = receiver->frame.length >= RK_MIN_ZERO_COPY;
    size_t room = was_large ? RK_FRAME_HEADER_SIZE : RK_READ_AHEAD_SIZE;
    struct iovec parts[] = {
        target,
        {receiver->ahead + receiver->ahead_length, room - receiver->ahead_length},
    };
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = RK_COUNT(parts)};
    ssize_t result = recvmsg(receiver->fd, &message, 0);
    if (result == 0 || (result < 0 && !rk_socket_would_block())) {
        rk_error_set_link_ended(error, result == 0 ? 0 : errno);
        return false;
    }
    size_t length = result < 0 ? 0 : (size_t)result;
    size_t of_payload = RK_MIN(length, target.iov_len);
    receiver->received += of_payload;
    receiver->ahead_length += length - of_payload;
    /* A short read has emptied the socket, so the next byte brings an event. */
    receiver->readable = length == parts[0].iov_len + parts[1].iov_len;
    return true;
}

/* OpenSSL reads ahead by itself, so the read-ahead buffer only collects a header. */
static bool read_encrypted(rk_receiver *receiver, struct iovec target, rk_error *error) {
    uint64_t *count = &receiver->received;
    if (target.iov_len == 0) {
        count = &receiver->ahead_length;
        target = (struct iovec){receiver->ahead + *count, RK_FRAME_HEADER_SIZE - *count};
    }
    rk_flow flow = rk_tls_stream_handshake(receiver->tls, error);
    if (flow == RK_FLOW_DONE) {
        flow = rk_tls_stream_read(receiver->tls, target.iov_base, target.iov_len, count, error);
    }
    receiver->readable = flow == RK_FLOW_DONE;
    return flow != RK_FLOW_FAILED;
}

/* Reads payload into `target` or, if that is empty, a header. False if the link has just failed. */
static bool read_more(rk_receiver *receiver, struct iovec target, rk_error *error) {
    if (!receiver->readable || receiver->ended) {
        return true;
    }
    memmove(receiver->ahead, receiver->ahead + receiver->ahead_start, receiver->ahead_length);
    receiver->ahead_start = 0;
    receiver->ended = !(receiver->tls ? read_encrypted : read_plain)(receiver, target, error);
    return !receiver->ended;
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

/* A sender resets its links before it reuses pages that it sent without a copy. On one host the
 * socket still refers to those pages, so what is read after a reset cannot be trusted. */
static bool may_be_overwritten(const rk_receiver *receiver) {
    struct pollfd link = {.fd = receiver->fd};
    return !receiver->tls && receiver->frame.length >= RK_MIN_ZERO_COPY && poll(&link, 1, 0) > 0;
}

rk_flow rk_receiver_receive(rk_receiver *receiver, uint8_t *payload, rk_error *error) {
    RK_ASSERT(receiver->has_frame);
    size_t early = RK_MIN(missing(receiver), receiver->ahead_length);
    if (early > 0) {
        memcpy(payload + receiver->received, take_ahead(receiver, early), early);
        receiver->received += early;
    }
    if (missing(receiver) > 0) {
        struct iovec target = {payload + receiver->received,
                               RK_MIN(missing(receiver), RK_FLOW_LIMIT)};
        if (!read_more(receiver, target, error)) {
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
