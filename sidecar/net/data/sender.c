#include "net/data/sender.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>

#include "base/memory.h"
#include "net/socket.h"

rk_sender *rk_sender_create(int fd, const rk_hello *hello, uint64_t epoch, const uint8_t *link_key,
                            SSL_CTX *tls_context) {
    rk_sender *sender = rk_allocate(1, sizeof *sender);
    *sender = (rk_sender){.fd = fd,
                          .epoch = epoch,
                          .link_key = link_key,
                          .tls_context = tls_context,
                          .can_zero_copy = true,
                          .hello = *hello};
    return sender;
}

void rk_sender_destroy(rk_sender *sender) {
    rk_tls_stream_destroy(sender->tls);
    rk_buffer_free(&sender->header);
    free(sender);
}

static reknit_status send_hello(rk_sender *sender, rk_error *error) {
    ssize_t sent = send(sender->fd, sender->hello.bytes + sender->hello_sent,
                        RK_HELLO_SIZE - sender->hello_sent, MSG_NOSIGNAL);
    if (sent < 0) {
        return rk_socket_would_block() ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot connect");
    }
    sender->hello_sent += (size_t)sent;
    return REKNIT_OK;
}

static bool answer_is(const rk_sender *sender, rk_hello_use use) {
    rk_proof expected = rk_hello_derive(&sender->hello, sender->link_key, use);
    return rk_proof_equal(&sender->answer, &expected);
}

static reknit_status check_answer(rk_sender *sender, rk_error *error) {
    if (answer_is(sender, RK_ANSWER_ENCRYPTED)) {
        rk_proof key = rk_hello_derive(&sender->hello, sender->link_key, RK_TLS_KEY);
        sender->tls = rk_tls_stream_create(sender->tls_context, sender->fd, true, &key);
    } else if (answer_is(sender, RK_ANSWER_PLAIN) && !rk_hello_wants_encryption(&sender->hello)) {
        sender->open = true;
    } else {
        return RK_FAIL(error, REKNIT_UNAVAILABLE, "whoever answered did not prove to be that peer");
    }
    return REKNIT_OK;
}

static reknit_status receive_answer(rk_sender *sender, rk_error *error) {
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
    return sender->answer_received < RK_PROOF_SIZE ? REKNIT_OK : check_answer(sender, error);
}

reknit_status rk_sender_on_events(rk_sender *sender, uint32_t events, rk_error *error) {
    if (events & EPOLLOUT) {
        sender->writable = true;
    }
    if (sender->hello_sent < RK_HELLO_SIZE) {
        RK_TRY(send_hello(sender, error));
    }
    if (sender->answer_received < RK_PROOF_SIZE) {
        RK_TRY(receive_answer(sender, error));
    }
    if (sender->tls) {
        rk_flow flow = rk_tls_stream_handshake(sender->tls, error);
        sender->open = flow == RK_FLOW_DONE;
        if (flow == RK_FLOW_FAILED) {
            return REKNIT_UNAVAILABLE;
        }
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
static rk_flow send_copy(rk_sender *sender, const uint8_t *bytes, size_t length, int flags,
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

static rk_flow send_from_file(rk_sender *sender, int file, off_t offset, size_t length,
                              rk_error *error) {
    rk_flow flow = RK_FLOW_DONE;
    if (sender->sent < RK_FRAME_HEADER_SIZE) {
        flow = send_copy(sender, NULL, 0, MSG_MORE, error);
    }
    if (flow != RK_FLOW_DONE) {
        return flow;
    }
    ssize_t result = sendfile(sender->fd, file, &offset, length);
    if (result == 0 || (result < 0 && !rk_socket_would_block())) {
        sender->can_zero_copy = false; /* a copy will show whether it is the link that has failed */
        return RK_FLOW_YIELDED;
    }
    /* A short count does not show that the socket is full, so no event need follow it. */
    return note_sent(sender, result, result > 0 ? (size_t)result : length, error);
}

/* The header shares a record with the start of the payload, so a small frame is one packet. */
static rk_flow send_first_record(rk_sender *sender, const uint8_t *payload, uint64_t length,
                                 rk_error *error) {
    uint8_t record[RK_TLS_RECORD_SIZE];
    size_t part = RK_MIN(length, sizeof record - RK_FRAME_HEADER_SIZE);
    memcpy(record, sender->header.data, RK_FRAME_HEADER_SIZE);
    if (part > 0) {
        memcpy(record + RK_FRAME_HEADER_SIZE, payload, part);
    }
    return rk_tls_stream_write(sender->tls, record, RK_FRAME_HEADER_SIZE + part, &sender->sent,
                               error);
}

static rk_flow send_encrypted(rk_sender *sender, const uint8_t *payload, uint64_t length,
                              rk_error *error) {
    /* OpenSSL writes each record by itself, which would otherwise make as many small packets. */
    bool corked = RK_FRAME_HEADER_SIZE + length - sender->sent > RK_TLS_RECORD_SIZE;
    if (corked) {
        rk_socket_cork(sender->fd, true);
    }
    rk_flow flow =
        sender->sent == 0 ? send_first_record(sender, payload, length, error) : RK_FLOW_DONE;
    if (flow == RK_FLOW_DONE && sender->sent < RK_FRAME_HEADER_SIZE + length) {
        uint64_t done = sender->sent - RK_FRAME_HEADER_SIZE;
        flow = rk_tls_stream_write(sender->tls, payload + done,
                                   RK_MIN(length - done, RK_FLOW_LIMIT), &sender->sent, error);
    }
    if (corked) {
        rk_socket_cork(sender->fd, false);
    }
    sender->writable = flow == RK_FLOW_DONE;
    return flow;
}

static rk_flow send_plain(rk_sender *sender, rk_payload payload, uint64_t length, rk_error *error) {
    size_t done = sender->sent - RK_MIN(sender->sent, RK_FRAME_HEADER_SIZE);
    size_t part = RK_MIN(length - done, RK_FLOW_LIMIT);
    return payload.file >= 0 && sender->can_zero_copy && length >= RK_MIN_ZERO_COPY
               ? send_from_file(sender, payload.file, (off_t)(payload.offset + done), part, error)
               : send_copy(sender, part > 0 ? payload.bytes + done : NULL, part, 0, error);
}

rk_flow rk_sender_send(rk_sender *sender, const rk_frame *frame, rk_payload payload,
                       rk_error *error) {
    if (!sender->open || !sender->writable) {
        return RK_FLOW_BLOCKED;
    }
    if (sender->sent == 0) {
        rk_buffer_clear(&sender->header);
        rk_put_frame(&sender->header, sender->epoch, frame);
    }
    rk_flow flow = sender->tls ? send_encrypted(sender, payload.bytes, frame->length, error)
                               : send_plain(sender, payload, frame->length, error);
    if (flow != RK_FLOW_DONE) {
        return flow;
    }
    if (sender->sent < RK_FRAME_HEADER_SIZE + frame->length) {
        return RK_FLOW_YIELDED;
    }
    sender->sent = 0;
    return RK_FLOW_DONE;
}
