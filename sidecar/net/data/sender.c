#include "net/data/sender.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>

#include "base/memory.h"
#include "net/socket.h"

rk_sender *rk_sender_create(int fd, const uint8_t *link_key, const rk_link_ends *ends) {
    rk_sender *sender = rk_allocate(1, sizeof *sender);
    sender->fd = fd;
    sender->may_lend = true;
    sender->epoch = ends->epoch;
    sender->hello = rk_hello_make(link_key, ends);
    sender->expected = rk_hello_answer(&sender->hello, link_key);
    return sender;
}

void rk_sender_destroy(rk_sender *sender) {
    rk_buffer_free(&sender->header);
    free(sender);
}

static reknit_status say_hello(rk_sender *sender, rk_error *error) {
    ssize_t sent = send(sender->fd, sender->hello.bytes + sender->hello_sent,
                        RK_HELLO_SIZE - sender->hello_sent, MSG_NOSIGNAL);
    if (sent < 0) {
        return rk_socket_would_block() ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot connect");
    }
    sender->hello_sent += (size_t)sent;
    return REKNIT_OK;
}

static reknit_status hear_answer(rk_sender *sender, rk_error *error) {
    ssize_t received = recv(sender->fd, sender->answer.bytes + sender->answer_received,
                            RK_PROOF_SIZE - sender->answer_received, 0);
    if (received < 0 && rk_socket_would_block()) {
        return REKNIT_OK;
    }
    if (received <= 0) {
        return RK_FAIL(error, REKNIT_UNAVAILABLE,
                       "it was turned down, as by another epoch, job or version of Reknit");
    }
    sender->answer_received += (size_t)received;
    if (sender->answer_received < RK_PROOF_SIZE) {
        return REKNIT_OK;
    }
    if (!rk_proof_equal(&sender->answer, &sender->expected)) {
        return RK_FAIL(error, REKNIT_UNAVAILABLE, "whoever answered did not prove to be that peer");
    }
    sender->proven = true;
    return REKNIT_OK;
}

reknit_status rk_sender_notice(rk_sender *sender, uint32_t events, rk_error *error) {
    if (events & EPOLLOUT) {
        sender->writable = true;
    }
    if (sender->hello_sent < RK_HELLO_SIZE) {
        RK_TRY(say_hello(sender, error));
    }
    if (!sender->proven) {
        RK_TRY(hear_answer(sender, error));
    }
    if (events & (EPOLLERR | EPOLLHUP | EPOLLRDHUP)) {
        rk_error_set_link_ended(error, rk_socket_error(sender->fd));
        return REKNIT_UNAVAILABLE;
    }
    return REKNIT_OK;
}

static rk_flow note_sent(rk_sender *sender, ssize_t result, size_t wanted, rk_error *error) {
    if (result < 0 && !rk_socket_would_block()) {
        rk_error_set_link_ended(error, errno);
        return RK_FLOW_FAILED;
    }
    size_t sent = result < 0 ? 0 : (size_t)result;
    sender->sent += sent;
    sender->writable = sent == wanted;
    return sender->writable ? RK_FLOW_DONE : RK_FLOW_BLOCKED;
}

/* Sends what is left of the header, and then `length` bytes. */
static rk_flow copy(rk_sender *sender, const uint8_t *bytes, size_t length, int flags,
                    rk_error *error) {
    size_t header_sent = RK_MIN(sender->sent, RK_FRAME_HEADER_SIZE);
    struct iovec parts[] = {
        {sender->header.data + header_sent, RK_FRAME_HEADER_SIZE - header_sent},
        {(uint8_t *)bytes, length},
    };
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = RK_COUNT(parts)};
    ssize_t result = sendmsg(sender->fd, &message, MSG_NOSIGNAL | flags);
    return note_sent(sender, result, parts[0].iov_len + length, error);
}

static rk_flow lend(rk_sender *sender, int file, off_t offset, size_t length, rk_error *error) {
    rk_flow flow = RK_FLOW_DONE;
    if (sender->sent < RK_FRAME_HEADER_SIZE) {
        flow = copy(sender, NULL, 0, MSG_MORE, error);
    }
    if (flow != RK_FLOW_DONE) {
        return flow;
    }
    ssize_t result = sendfile(sender->fd, file, &offset, length);
    if (result == 0 || (result < 0 && !rk_socket_would_block())) {
        sender->may_lend = false; /* a copy will show whether it is the link that has failed */
        return RK_FLOW_YIELDED;
    }
    /* A short count does not show that the socket is full, so no event need follow it. */
    return note_sent(sender, result, result > 0 ? (size_t)result : length, error);
}

rk_flow rk_sender_send(rk_sender *sender, const rk_frame *frame, rk_payload payload,
                       rk_error *error) {
    if (!sender->proven || !sender->writable) {
        return RK_FLOW_BLOCKED;
    }
    if (sender->sent == 0) {
        rk_buffer_clear(&sender->header);
        rk_put_frame(&sender->header, sender->epoch, frame);
    }
    size_t done = sender->sent - RK_MIN(sender->sent, RK_FRAME_HEADER_SIZE);
    size_t length = RK_MIN(frame->length - done, RK_FLOW_LIMIT);
    rk_flow flow = payload.file >= 0 && sender->may_lend && frame->length >= RK_MIN_ZERO_COPY
                       ? lend(sender, payload.file, (off_t)(payload.offset + done), length, error)
                       : copy(sender, length > 0 ? payload.bytes + done : NULL, length, 0, error);
    if (flow != RK_FLOW_DONE) {
        return flow;
    }
    if (sender->sent < RK_FRAME_HEADER_SIZE + frame->length) {
        return RK_FLOW_YIELDED;
    }
    sender->sent = 0;
    return RK_FLOW_DONE;
}
