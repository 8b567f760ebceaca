/* Data links: one-way TCP connections between the members of one epoch. One thread uses it, and
 * nothing here blocks. SIGPIPE must be ignored.
 *
 * Peers are named by their seat: their index in the roster, which for a worker is its slot.
 *
 * A sender dials when it first has a frame for a peer. Both ends prove that they hold the link key
 * and are that epoch's members before any frame passes, and an encrypted link then runs TLS. The
 * receiving end never has data to send, so its kernel's keep-alive probes are the link's
 * acknowledged heartbeat, which no busy thread can delay. A receiver that is slow to read is not a
 * failure. */
#pragma once

#include "config/settings.h"
#include "net/credentials.h"
#include "net/data/flow.h"
#include "net/data/frame.h"
#include "protocol/roster.h"

typedef struct rk_mesh rk_mesh;

typedef struct {
    const char *host; /* the IP literal to listen on and dial from */
    uint16_t port;    /* 0 for any */
    const uint8_t *link_key;
    int64_t timeout_ms; /* for a link to open, and for its silence */
    rk_encryption encryption;
} rk_mesh_options;

REKNIT_MUST_USE reknit_status rk_mesh_open(const rk_mesh_options *options, rk_mesh **mesh,
                                           rk_error *error);
void rk_mesh_close(rk_mesh *mesh);
uint16_t rk_mesh_port(const rk_mesh *mesh);

/* Closes every link, and from now on admits only those of the roster's epoch. With RK_NO_SLOT it
 * admits none. No member dials before all have entered. Frames that are sent but still on their
 * way are lost, whereas rk_mesh_close lets them arrive. */
void rk_mesh_enter(rk_mesh *mesh, const rk_roster *roster, int own_slot);

/* Within the epoch, follows the seats whose member has changed. Other links are left alone. */
void rk_mesh_amend(rk_mesh *mesh, const rk_roster *roster);

/* Becomes readable when a call below that made no progress may now make some, or a link needs
 * service. Unread frames do not keep it readable. */
int rk_mesh_fd(const rk_mesh *mesh);

/* Accepts, opens and checks links, and clears the descriptor. Try sending and receiving after it.
 * Returns the milliseconds after which it wants another call in any case, or -1. */
int64_t rk_mesh_service(rk_mesh *mesh);

/* Two members also have a second link each way, the side link, for messages and votes, so that
 * those and the world's calls over TCP cannot hold each other up. This gives the peer number to use
 * for it, in place of the seat. */
uint32_t rk_mesh_side_link(const rk_mesh *mesh, uint32_t seat);

/* The seats that have opened a side link to this one. */
const uint32_t *rk_mesh_side_callers(const rk_mesh *mesh, size_t *count);

/* The first seat to or from which a link has failed in this epoch, or RK_NO_SLOT. Frames that
 * had arrived by then can still be received, but for long ones on a link that was reset. `why` may
 * be NULL. */
int rk_mesh_broken(const rk_mesh *mesh, rk_error *why);

/* True once the kernel has all of the frame. Until then, repeat it with the same contents. */
bool rk_mesh_send(rk_mesh *mesh, uint32_t to, const rk_frame *frame, const void *payload);

/* The same, for a payload that a plain link may send with sendfile: see rk_payload. */
bool rk_mesh_send_zero_copy(rk_mesh *mesh, uint32_t to, const rk_frame *frame, rk_payload payload);

/* The next frame from a peer, or NULL until its header is whole. It stays next until received. */
const rk_frame *rk_mesh_peek(rk_mesh *mesh, uint32_t from);

/* True once the peeked frame's payload is whole. Until then, repeat it with the same contents. */
bool rk_mesh_receive(rk_mesh *mesh, uint32_t from, void *payload);
