#include "messages/relays.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "net/socket.h"

enum {
    CHUNK_BYTES = 1024 * 1024, /* each message costs a round trip between the sidecars */
    DROPPED_BYTES = 64 * 1024,
    EVENT_BATCH = 64
};

struct rk_relay {
    rk_relay *next;
    int fd;
    uint32_t rank;
    uint32_t peer;
    bool readable; /* these two are false once the socket has said no, until its next event */
    bool writable;
    uint64_t written; /* bytes from the trainer, and to it, in this segment */
    uint64_t delivered;
    rk_fetch fetch;
};

static reknit_status check_new(const rk_relays *relays, const rk_session *session, int fd,
                               uint32_t peer, rk_error *error) {
    int type = 0;
    socklen_t length = sizeof type;
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &length) != 0 || type != SOCK_STREAM) {
        return RK_FAIL(error, REKNIT_INVALID, "only a stream socket can be relayed");
    }
    if (peer >= session->world_size || peer == session->rank) {
        return RK_FAIL(error, REKNIT_INVALID, "%" PRIu32 " is not another rank", peer);
    }
    for (const rk_relay *relay = relays->first; relay; relay = relay->next) {
        if (relay->peer == peer) {
            return RK_FAIL(error, REKNIT_INVALID, "there is a relay to rank %" PRIu32 " already",
                           peer);
        }
    }
    return REKNIT_OK;
}

/* A backlog is taken whole, and Linux would let a TCP socket's grow past a small journal. */
static reknit_status bound_backlog(int fd, rk_error *error) {
    int bytes = CHUNK_BYTES;
    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, sizeof bytes) != 0) {
        return RK_FAIL_ERRNO(error, "cannot set the socket's receive buffer");
    }
    return REKNIT_OK;
}

reknit_status rk_relays_add(rk_relays *relays, const rk_session *session, int fd, uint32_t peer,
                            rk_error *error) {
    RK_TRY(check_new(relays, session, fd, peer, error));
    RK_TRY(bound_backlog(fd, error));
    if (relays->epoll < 0) {
        relays->epoll = epoll_create1(EPOLL_CLOEXEC);
    }
    rk_relay *relay = rk_allocate(1, sizeof *relay);
    *relay = (rk_relay){.next = relays->first, .fd = fd, .rank = session->rank, .peer = peer};
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET, .data.ptr = relay};
    if (epoll_ctl(relays->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        free(relay);
        return RK_FAIL_ERRNO(error, "cannot watch the socket");
    }
    relays->first = relay;
    return REKNIT_OK;
}

void rk_relays_close(rk_relays *relays) {
    while (relays->first) {
        rk_relay *relay = relays->first;
        relays->first = relay->next;
        rk_transport_cancel(relays->context->transport, &relay->fetch);
        close(relay->fd);
        free(relay);
    }
    rk_close_if_open(&relays->epoll);
    relays->segment = 0;
    relays->throttled = false;
}

static uint64_t read_some(const rk_relay *relay, void *place, uint64_t length) {
    ssize_t got = recv(relay->fd, place, length, MSG_DONTWAIT);
    return got > 0 ? (uint64_t)got : 0;
}

/* Reads straight into the journal. The socket may give less than it announced, as when it breaks.
 */
static reknit_status read_message(rk_journal *journal, const rk_relay *relay, uint64_t length,
                                  rk_span *span, rk_error *error) {
    RK_TRY(rk_journal_alloc(journal, length, span, error));
    uint64_t got = read_some(relay, rk_journal_bytes(journal, *span), length);
    if (got == length) {
        return REKNIT_OK;
    }
    rk_span too_long = *span;
    reknit_status status = rk_journal_alloc(journal, got, span, error);
    if (status == REKNIT_OK) {
        memcpy(rk_journal_bytes(journal, *span), rk_journal_bytes(journal, too_long), got);
    }
    rk_arena_unref(&journal->arena, &too_long);
    return status;
}

/* What the rank wrote before its restart stands, so only the bytes beyond it are logged. */
static reknit_status take_chunk(rk_relays *relays, rk_relay *relay, uint64_t most,
                                rk_error *error) {
    rk_message_log *message_log = rk_journal_message_log(relays->context->journal, relays->segment);
    rk_message_stream *stream = rk_message_log_stream(
        message_log, (rk_stream_id){RK_RELAY_CHANNEL, relay->rank, relay->peer});
    if (relay->written < stream->end) {
        static uint8_t dropped[DROPPED_BYTES];
        uint64_t repeated = RK_MIN(most, stream->end - relay->written);
        relay->written += read_some(relay, dropped, RK_MIN(repeated, sizeof dropped));
        return REKNIT_OK;
    }
    rk_span span;
    RK_TRY(read_message(relays->context->journal, relay, most, &span, error));
    if (span.length > 0) {
        relay->written += span.length;
        rk_message_log_add(message_log, stream, (rk_message){.span = span, .cost = span.length});
        rk_transport_retry_pending(relays->context->transport);
    }
    return REKNIT_OK;
}

/* Takes all that has been written by now. Whatever comes later brings an event. */
static reknit_status take_written(rk_relays *relays, rk_relay *relay, rk_error *error) {
    int waiting = 0;
    relay->readable = false;
    uint64_t end = relay->written + (ioctl(relay->fd, FIONREAD, &waiting) ? 0 : (uint64_t)waiting);
    for (uint64_t before = UINT64_MAX; relay->written < end && relay->written != before;) {
        before = relay->written;
        RK_TRY(take_chunk(relays, relay, RK_MIN(end - before, CHUNK_BYTES), error));
    }
    return REKNIT_OK;
}

/* At a segment's end nothing may stay in the socket, or it would count as the next one's. */
static bool must_throttle(rk_relays *relays, const rk_session *session) {
    return !(session->has_request && rk_call_ends_segment(session->request.signature.kind)) &&
           rk_message_call_must_throttle(relays->context, relays->segment, session->rank,
                                         CHUNK_BYTES);
}

static void pass_on(rk_relays *relays, rk_relay *relay, bool *moved) {
    rk_span *bytes = &relay->fetch.bytes;
    ssize_t sent = send(relay->fd, rk_journal_bytes(relays->context->journal, *bytes),
                        bytes->length, MSG_DONTWAIT | MSG_NOSIGNAL);
    relay->writable = sent == (ssize_t)bytes->length;
    if (sent > 0) {
        bytes->offset += (uint64_t)sent;
        bytes->length -= (uint64_t)sent;
        relay->delivered += (uint64_t)sent;
        *moved = true;
    }
    if (bytes->length == 0) {
        rk_transport_cancel(relays->context->transport, &relay->fetch);
    }
}

static reknit_status drive_one(rk_relays *relays, rk_relay *relay, const rk_session *session,
                               bool *moved, rk_error *error) {
    rk_fetch *fetch = &relay->fetch;
    if (relay->readable && must_throttle(relays, session)) {
        relays->throttled = true;
    } else if (relay->readable) {
        RK_TRY(take_written(relays, relay, error));
        *moved = true;
    }
    if (fetch->state == RK_FETCH_EVICTED) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay: what rank %" PRIu32
                       " wrote to it" RK_WAS_EVICTED,
                       relay->rank, relay->peer);
    }
    if (fetch->state == RK_FETCH_FILLED && relay->writable) {
        pass_on(relays, relay, moved);
    }
    if (fetch->state == RK_FETCH_NONE) {
        rk_stream_id stream = {RK_RELAY_CHANNEL, relay->peer, relay->rank};
        *fetch = (rk_fetch){.message = {relays->segment, stream, relay->delivered}};
        rk_transport_fetch(relays->context->transport, fetch);
        *moved = true;
    }
    return REKNIT_OK;
}

/* Between a checkpoint and the trainer's going on from it, there is nothing to carry. */
int rk_relays_fd(const rk_relays *relays) {
    return relays->first && rk_journal_message_log(relays->context->journal, relays->segment)
               ? relays->epoll
               : -1;
}

reknit_status rk_relays_drive(rk_relays *relays, const rk_session *session, bool *moved,
                              rk_error *error) {
    relays->throttled = false;
    if (rk_relays_fd(relays) < 0) {
        return REKNIT_OK;
    }
    struct epoll_event events[EVENT_BATCH];
    for (int i = epoll_wait(relays->epoll, events, EVENT_BATCH, 0); i > 0; i--) {
        rk_relay *relay = events[i - 1].data.ptr;
        relay->readable |= (events[i - 1].events & EPOLLIN) != 0;
        relay->writable |= (events[i - 1].events & EPOLLOUT) != 0;
    }
    for (rk_relay *relay = relays->first; relay; relay = relay->next) {
        RK_TRY(drive_one(relays, relay, session, moved, error));
    }
    return REKNIT_OK;
}

reknit_status rk_relays_begin_segment(rk_relays *relays, rk_error *error) {
    for (rk_relay *relay = relays->first; relay; relay = relay->next) {
        /* A load that is answered from the journal has not waited for anyone to read set-up. */
        if (relays->segment == 0) {
            RK_TRY(take_written(relays, relay, error));
        }
        rk_transport_cancel(relays->context->transport, &relay->fetch);
        relay->written = relay->delivered = 0;
    }
    relays->segment = rk_journal_segment(relays->context->journal);
    return REKNIT_OK;
}
