#include "net/data/mesh.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "net/data/pending_accepts.h"
#include "net/data/receiver.h"
#include "net/data/sender.h"

enum {
    BUSY_TIMEOUTS = 10,
    EVENT_BATCH = 64
};

/* An epoll event's data is a source in its upper half and a slot in its lower. */
typedef enum {
    SOURCE_WAKE,
    SOURCE_PENDING_ACCEPTS,
    SOURCE_SENDER,
    SOURCE_RECEIVER
} event_source;

/* Each direction gets one link in an epoch. */
typedef struct {
    uint64_t incarnation;
    char host[RK_HOST_SIZE];
    uint16_t port;
    bool dialled;
    bool broken;
    int64_t dialled_at;
    rk_sender *sender;     /* NULL until dialled, and after it fails */
    rk_receiver *receiver; /* NULL until admitted */
} mesh_peer;

struct rk_mesh {
    uint8_t link_key[RK_LINK_KEY_SIZE];
    int64_t timeout_ms;
    rk_encryption encryption;
    SSL_CTX *tls_context;
    rk_pending_accepts *pending_accepts;
    int epoll;
    int wake_fd;
    bool woken;

    uint64_t epoch;
    int own_slot;
    uint32_t seat_count;
    uint32_t peer_count; /* each seat, and then each again for its side links */
    mesh_peer *peers;
    uint32_t side_callers[RK_MAX_SEATS];
    size_t side_caller_count;
    int64_t dial_deadline; /* no link that is still opening has an earlier one */
    int broken;
    rk_error why;
};

static bool watch(rk_mesh *mesh, int fd, uint32_t events, event_source source, uint32_t slot) {
    struct epoll_event event = {.events = events, .data.u64 = (uint64_t)source << 32 | slot};
    return epoll_ctl(mesh->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

/* Makes the descriptor readable, for a reason that no socket will report. */
static void wake(rk_mesh *mesh) {
    if (!mesh->woken) {
        mesh->woken = eventfd_write(mesh->wake_fd, 1) == 0;
    }
}

static void mark_broken(rk_mesh *mesh, const char *direction, uint32_t slot,
                        const rk_error *cause) {
    mesh->peers[slot].broken = true;
    if (mesh->broken == RK_NO_SLOT) {
        mesh->broken = (int)(slot % mesh->seat_count);
        rk_error_set(&mesh->why, "the data link %s slot %d at %s: %s", direction, mesh->broken,
                     mesh->peers[slot].host, cause->text);
        wake(mesh);
    }
}

static void close_sender(mesh_peer *peer, bool let_frames_arrive) {
    if (!peer->sender) {
        return;
    }
    if (let_frames_arrive) {
        close(peer->sender->fd);
    } else {
        rk_socket_abort(peer->sender->fd);
    }
    rk_sender_destroy(peer->sender);
    peer->sender = NULL;
}

static void fail_sender(rk_mesh *mesh, uint32_t slot, const rk_error *cause) {
    close_sender(&mesh->peers[slot], false);
    mark_broken(mesh, "to", slot, cause);
}

static void fail_receiver(rk_mesh *mesh, uint32_t slot, const rk_error *cause) {
    const mesh_peer *peer = &mesh->peers[slot];
    const rk_tls_stream *tls = peer->receiver->tls;
    if (mesh->broken == RK_NO_SLOT && tls && rk_tls_stream_was_altered(tls)) {
        rk_log(RK_WARN, "data_link_altered",
               RK_FIELDS(RK_TEXT("host", peer->host), RK_TEXT("error", cause->text)),
               "Data from a peer was changed on its way, and is refused. It will be sent again.");
    }
    mark_broken(mesh, "from", slot, cause);
}

static void close_peer(mesh_peer *peer, bool let_frames_arrive) {
    close_sender(peer, let_frames_arrive);
    if (peer->receiver) {
        rk_socket_abort(peer->receiver->fd);
        rk_receiver_destroy(peer->receiver);
    }
}

static mesh_peer peer_for(const rk_identity *member) {
    mesh_peer peer = {.incarnation = member->incarnation, .port = member->data_port};
    rk_text_copy(peer.host, sizeof peer.host, member->host);
    return peer;
}

static void leave(rk_mesh *mesh, bool let_frames_arrive) {
    for (uint32_t slot = 0; slot < mesh->peer_count; slot++) {
        close_peer(&mesh->peers[slot], let_frames_arrive);
    }
    free(mesh->peers);
    mesh->peers = NULL;
    mesh->peer_count = 0;
    mesh->side_caller_count = 0;
    mesh->own_slot = RK_NO_SLOT;
    mesh->broken = RK_NO_SLOT;
    mesh->dial_deadline = INT64_MAX;
}

void rk_mesh_enter(rk_mesh *mesh, const rk_roster *roster, int own_slot) {
    leave(mesh, false);
    if (own_slot == RK_NO_SLOT) {
        return;
    }
    RK_ASSERT((uint32_t)own_slot < rk_roster_seats(roster));
    mesh->epoch = roster->epoch;
    mesh->own_slot = own_slot;
    mesh->seat_count = rk_roster_seats(roster);
    mesh->peer_count = 2 * mesh->seat_count;
    mesh->peers = rk_allocate(mesh->peer_count, sizeof *mesh->peers);
    for (uint32_t slot = 0; slot < mesh->peer_count; slot++) {
        mesh->peers[slot] = peer_for(&roster->slots[slot % mesh->seat_count].member);
    }
}

void rk_mesh_amend(rk_mesh *mesh, const rk_roster *roster) {
    mesh->broken = RK_NO_SLOT;
    mesh->side_caller_count = 0;
    for (uint32_t slot = 0; slot < mesh->peer_count; slot++) {
        RK_ASSERT(mesh->seat_count > 0);
        const rk_identity *member = &roster->slots[slot % mesh->seat_count].member;
        mesh_peer *peer = &mesh->peers[slot];
        if (peer->incarnation != member->incarnation) {
            close_peer(peer, false);
            *peer = peer_for(member);
        }
        if (peer->broken) {
            mark_broken(mesh, "with", slot, &(rk_error){"it has failed"});
        }
        if (peer->receiver && slot >= mesh->seat_count) {
            mesh->side_callers[mesh->side_caller_count++] = slot - mesh->seat_count;
        }
    }
}

uint32_t rk_mesh_side_link(const rk_mesh *mesh, uint32_t seat) {
    return mesh->seat_count + seat;
}

const uint32_t *rk_mesh_side_callers(const rk_mesh *mesh, size_t *count) {
    *count = mesh->side_caller_count;
    return mesh->side_callers;
}

/* This member's number on a link with that peer. */
static uint32_t own_end(const rk_mesh *mesh, uint32_t peer) {
    return peer - peer % mesh->seat_count + (uint32_t)mesh->own_slot;
}

static rk_link_ends ends_of(const rk_mesh *mesh, uint32_t from, uint32_t to) {
    return (rk_link_ends){.epoch = mesh->epoch,
                          .from = from,
                          .to = to,
                          .from_incarnation = mesh->peers[from].incarnation,
                          .to_incarnation = mesh->peers[to].incarnation};
}

static bool is_expected(const rk_mesh *mesh, uint32_t from, const rk_hello *hello) {
    if (from >= mesh->peer_count || mesh->peers[from].receiver) {
        return false;
    }
    rk_link_ends ends = ends_of(mesh, from, own_end(mesh, from));
    return rk_hello_check(hello, mesh->link_key, &ends);
}

static bool wants_encryption(const rk_mesh *mesh, uint32_t peer) {
    return mesh->encryption == RK_ENCRYPT_ALWAYS ||
           (mesh->encryption == RK_ENCRYPT_AUTO && !rk_host_is_loopback(mesh->peers[peer].host));
}

/* Refusing marks nothing broken, or any client on the network could disturb the job. A real peer
 * that is refused sees its own dial fail. */
static void admit(void *context, int fd, const rk_hello *hello) {
    rk_mesh *mesh = context;
    uint32_t from = rk_hello_sender(hello);
    if (!is_expected(mesh, from, hello)) {
        rk_socket_abort(fd);
        return;
    }
    bool encrypted = rk_hello_wants_encryption(hello) || wants_encryption(mesh, from);
    rk_proof answer =
        rk_hello_derive(hello, mesh->link_key, encrypted ? RK_ANSWER_ENCRYPTED : RK_ANSWER_PLAIN);
    if (!watch(mesh, fd, EPOLLIN | EPOLLRDHUP | EPOLLET, SOURCE_RECEIVER, from) ||
        send(fd, answer.bytes, RK_PROOF_SIZE, MSG_NOSIGNAL) != RK_PROOF_SIZE) {
        rk_socket_abort(fd);
        return;
    }
    rk_socket_keep_alive(fd, mesh->timeout_ms);
    rk_tls_stream *tls = NULL;
    if (encrypted) {
        rk_proof key = rk_hello_derive(hello, mesh->link_key, RK_TLS_KEY);
        tls = rk_tls_stream_create(mesh->tls_context, fd, false, &key);
    }
    mesh->peers[from].receiver = rk_receiver_create(fd, mesh->epoch, tls);
    if (from >= mesh->seat_count) {
        mesh->side_callers[mesh->side_caller_count++] = from - mesh->seat_count;
    }
}

static reknit_status dial(rk_mesh *mesh, uint32_t to, rk_error *error) {
    mesh_peer *peer = &mesh->peers[to];
    peer->dialled = true;
    if (peer->incarnation == 0) {
        return RK_FAIL(error, REKNIT_UNAVAILABLE, "the slot is empty");
    }
    rk_address address;
    int fd = -1;
    RK_TRY(rk_address_parse(peer->host, peer->port, &address, error));
    RK_TRY(rk_socket_dial(&rk_pending_accepts_listener(mesh->pending_accepts)->address, &address,
                          &fd, error));
    rk_socket_keep_alive(fd, mesh->timeout_ms);
    rk_link_ends ends = ends_of(mesh, own_end(mesh, to), to);
    rk_hello hello = rk_hello_make(mesh->link_key, &ends, wants_encryption(mesh, to));
    peer->sender = rk_sender_create(fd, &hello, mesh->epoch, mesh->link_key, mesh->tls_context);
    if (!watch(mesh, fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, SOURCE_SENDER, to)) {
        return RK_FAIL_ERRNO(error, "cannot watch the connection");
    }
    peer->dialled_at = rk_now_ms();
    mesh->dial_deadline = RK_MIN(mesh->dial_deadline, peer->dialled_at + mesh->timeout_ms);
    wake(mesh); /* the caller must learn of the deadline before it sleeps */
    return REKNIT_OK;
}

static void expire_dials(rk_mesh *mesh, int64_t now) {
    mesh->dial_deadline = INT64_MAX;
    for (uint32_t slot = 0; slot < mesh->peer_count; slot++) {
        const mesh_peer *peer = &mesh->peers[slot];
        if (!peer->sender || peer->sender->open) {
            continue;
        }
        /* A peer whose kernel has answered may itself be busy, as with gigabytes of fresh pages. */
        int64_t limit_ms = mesh->timeout_ms * (peer->sender->hello_sent > 0 ? BUSY_TIMEOUTS : 1);
        if (peer->dialled_at + limit_ms > now) {
            mesh->dial_deadline = RK_MIN(mesh->dial_deadline, peer->dialled_at + limit_ms);
            continue;
        }
        rk_error cause;
        rk_error_set(&cause, "no answer came in %s", rk_text_duration(limit_ms).text);
        fail_sender(mesh, slot, &cause);
    }
}

static void dispatch(rk_mesh *mesh, const struct epoll_event *event) {
    uint32_t slot = (uint32_t)event->data.u64;
    rk_error cause;
    switch ((event_source)(event->data.u64 >> 32)) {
    case SOURCE_WAKE:
        mesh->woken = false; /* each write is an edge, so the count need not be read */
        break;
    case SOURCE_PENDING_ACCEPTS:
        rk_pending_accepts_service(mesh->pending_accepts);
        break;
    case SOURCE_SENDER:
        if (rk_sender_on_events(mesh->peers[slot].sender, event->events, &cause) != REKNIT_OK) {
            fail_sender(mesh, slot, &cause);
        }
        break;
    case SOURCE_RECEIVER:
        if (rk_receiver_on_events(mesh->peers[slot].receiver, event->events, &cause) != REKNIT_OK) {
            fail_receiver(mesh, slot, &cause);
        }
        break;
    }
}

static int64_t next_deadline(const rk_mesh *mesh) {
    int64_t accept_deadline = rk_pending_accepts_deadline(mesh->pending_accepts);
    return RK_MIN(mesh->dial_deadline, accept_deadline);
}

int64_t rk_mesh_service(rk_mesh *mesh) {
    struct epoll_event events[EVENT_BATCH];
    int count = epoll_wait(mesh->epoll, events, EVENT_BATCH, 0);
    for (int i = 0; i < count; i++) {
        dispatch(mesh, &events[i]);
    }
    if (count == EVENT_BATCH) {
        return 0; /* an answer may be among the events that remain, so nothing expires yet */
    }
    if (next_deadline(mesh) == INT64_MAX) {
        return -1;
    }
    int64_t now = rk_now_ms();
    if (mesh->dial_deadline <= now) {
        expire_dials(mesh, now);
    }
    if (rk_pending_accepts_deadline(mesh->pending_accepts) <= now) {
        rk_pending_accepts_service(mesh->pending_accepts);
    }
    int64_t deadline = next_deadline(mesh);
    return deadline == INT64_MAX ? -1 : RK_MAX(deadline - now, 0);
}

bool rk_mesh_send(rk_mesh *mesh, uint32_t to, const rk_frame *frame, const void *payload) {
    return rk_mesh_send_zero_copy(mesh, to, frame, (rk_payload){.bytes = payload, .file = -1});
}

bool rk_mesh_send_zero_copy(rk_mesh *mesh, uint32_t to, const rk_frame *frame, rk_payload payload) {
    RK_ASSERT(to < mesh->peer_count);
    mesh_peer *peer = &mesh->peers[to];
    rk_error cause;
    if (!peer->dialled && dial(mesh, to, &cause) != REKNIT_OK) {
        fail_sender(mesh, to, &cause);
    }
    if (!peer->sender) {
        return false;
    }
    rk_flow outcome = rk_sender_send(peer->sender, frame, payload, &cause);
    if (outcome == RK_FLOW_FAILED) {
        fail_sender(mesh, to, &cause);
    } else if (outcome == RK_FLOW_YIELDED) {
        wake(mesh);
    }
    return outcome == RK_FLOW_DONE;
}

static bool is_read(rk_mesh *mesh, uint32_t from, rk_flow outcome, const rk_error *cause) {
    if (outcome == RK_FLOW_FAILED) {
        fail_receiver(mesh, from, cause);
    } else if (outcome == RK_FLOW_YIELDED) {
        wake(mesh);
    }
    return outcome == RK_FLOW_DONE;
}

const rk_frame *rk_mesh_peek(rk_mesh *mesh, uint32_t from) {
    rk_receiver *receiver = from < mesh->peer_count ? mesh->peers[from].receiver : NULL;
    rk_error cause;
    if (!receiver || !is_read(mesh, from, rk_receiver_peek(receiver, &cause), &cause)) {
        return NULL;
    }
    return &receiver->frame;
}

bool rk_mesh_receive(rk_mesh *mesh, uint32_t from, void *payload) {
    RK_ASSERT(from < mesh->peer_count && mesh->peers[from].receiver);
    rk_error cause;
    rk_flow outcome = rk_receiver_receive(mesh->peers[from].receiver, payload, &cause);
    return is_read(mesh, from, outcome, &cause);
}

int rk_mesh_broken(const rk_mesh *mesh, rk_error *why) {
    if (why && mesh->broken != RK_NO_SLOT) {
        *why = mesh->why;
    }
    return mesh->broken;
}

int rk_mesh_fd(const rk_mesh *mesh) {
    return mesh->epoll;
}

uint16_t rk_mesh_port(const rk_mesh *mesh) {
    return rk_pending_accepts_listener(mesh->pending_accepts)->port;
}

static reknit_status start(rk_mesh *mesh, const rk_mesh_options *options, rk_error *error) {
    rk_pending_accepts_options pending_accepts = {.host = options->host,
                                                  .port = options->port,
                                                  .timeout_ms = options->timeout_ms,
                                                  .context = mesh,
                                                  .on_hello = admit};
    RK_TRY(rk_pending_accepts_open(&pending_accepts, &mesh->pending_accepts, error));
    RK_TRY(rk_tls_stream_context(&mesh->tls_context, error));
    mesh->epoll = epoll_create1(EPOLL_CLOEXEC);
    mesh->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (mesh->epoll < 0 || mesh->wake_fd < 0 ||
        !watch(mesh, mesh->wake_fd, EPOLLIN | EPOLLET, SOURCE_WAKE, 0) ||
        !watch(mesh, rk_pending_accepts_fd(mesh->pending_accepts), EPOLLIN, SOURCE_PENDING_ACCEPTS,
               0)) {
        return RK_FAIL_ERRNO(error, "cannot watch the data links");
    }
    return REKNIT_OK;
}

reknit_status rk_mesh_open(const rk_mesh_options *options, rk_mesh **mesh, rk_error *error) {
    rk_mesh *made = rk_allocate(1, sizeof *made);
    *made = (rk_mesh){.timeout_ms = options->timeout_ms,
                      .encryption = options->encryption,
                      .epoll = -1,
                      .wake_fd = -1};
    memcpy(made->link_key, options->link_key, RK_LINK_KEY_SIZE);
    leave(made, false);
    reknit_status status = start(made, options, error);
    if (status != REKNIT_OK) {
        rk_mesh_close(made);
        made = NULL;
    }
    *mesh = made;
    return status;
}

void rk_mesh_close(rk_mesh *mesh) {
    if (!mesh) {
        return;
    }
    leave(mesh, true);
    rk_pending_accepts_close(mesh->pending_accepts);
    rk_close_if_open(&mesh->wake_fd);
    rk_close_if_open(&mesh->epoll);
    SSL_CTX_free(mesh->tls_context);
    free(mesh);
}
