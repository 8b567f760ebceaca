#include "messages/transport.h"

#include <inttypes.h>

#include "base/memory.h"
#include "messages/outbox.h"
#include "net/data/frame_kinds.h"

enum {
    ID_INDEX_BITS = 24, /* the rest tell an id from earlier ones with its index */
    FLAG_EVICTED = 1,
    FLAG_NCCL_MARKER = 2,
    OUTCOME_SHIFT = 4, /* the flags above it are an rk_range_outcome */
};

/* The payload on its way in from one seat. */
typedef struct {
    bool has_place;
    rk_span place;
    uint8_t request[RK_REQUEST_SIZE];
} peer_state;

struct rk_message_transport {
    rk_journal *journal;
    const rk_recovery *recovery;
    rk_mesh *mesh;

    rk_fetch **fetches; /* by index; NULL for a free one */
    size_t fetch_capacity;
    size_t fetch_count;
    size_t lowest_free;
    uint64_t ids;

    rk_pending_fetch *pending;
    size_t pending_capacity;
    size_t pending_count;

    rk_probe *probes;
    size_t probe_capacity;
    size_t probe_count;

    rk_state_request *state_requests; /* oldest first */
    size_t state_request_capacity;
    size_t state_request_count;

    rk_outbox outbox;
    rk_buffer scratch;
    peer_state seats[RK_MAX_SEATS];
};

rk_message_transport *rk_transport_create(rk_journal *journal, const rk_recovery *recovery,
                                          rk_mesh *mesh) {
    rk_message_transport *transport = rk_allocate(1, sizeof *transport);
    transport->journal = journal;
    transport->recovery = recovery;
    transport->mesh = mesh;
    transport->outbox.journal = journal;
    transport->outbox.mesh = mesh;
    return transport;
}

static size_t index_of(uint64_t id) {
    return id & ((1U << ID_INDEX_BITS) - 1);
}

static void close_fetch(rk_message_transport *transport, rk_fetch *fetch, rk_fetch_state state) {
    size_t index = index_of(fetch->id);
    transport->fetches[index] = NULL;
    transport->lowest_free = RK_MIN(transport->lowest_free, index);
    fetch->state = state;
}

/* A message that reaches another rank shows that both have made their calls. */
static void note_progress(rk_message_transport *transport, const rk_message_id *message,
                          uint32_t rank, uint64_t calls) {
    rk_message_log *message_log = rk_journal_message_log(transport->journal, message->segment);
    if (message_log && message->stream.from != message->stream.to) {
        rk_message_log_note_progress(message_log, rank, calls);
    }
}

/* Takes the answer's span over. Its fetch may have been cancelled. */
static void fill(rk_message_transport *transport, const rk_frame *frame, rk_span held,
                 rk_span bytes) {
    size_t index = index_of(frame->position);
    rk_fetch *fetch = index < transport->fetch_count ? transport->fetches[index] : NULL;
    if (!fetch || fetch->id != frame->position) {
        rk_arena_unref(&transport->journal->arena, &held);
        return;
    }
    close_fetch(transport, fetch, frame->flags & FLAG_EVICTED ? RK_FETCH_EVICTED : RK_FETCH_FILLED);
    const rk_stream_id *stream = &fetch->message.stream;
    if (!fetch->of_state) {
        note_progress(transport, &fetch->message,
                      stream->channel == RK_PROGRESS_CHANNEL ? stream->to : stream->from,
                      frame->calls);
    }
    fetch->signature = frame->signature;
    fetch->is_nccl_marker = frame->flags & FLAG_NCCL_MARKER;
    fetch->outcome = (rk_range_outcome)RK_MIN(frame->flags >> OUTCOME_SHIFT, RK_RANGE_NO_STATE);
    fetch->held = held;
    fetch->bytes = bytes;
}

/* Its payload is what `scratch` holds. */
static void send_request(rk_message_transport *transport, uint32_t seat, rk_frame frame) {
    rk_outgoing item = {.seat = seat, .frame = frame};
    RK_ASSERT(transport->scratch.length == sizeof item.request);
    memcpy(item.request, transport->scratch.data, sizeof item.request);
    item.frame.length = sizeof item.request;
    rk_buffer_clear(&transport->scratch);
    rk_outbox_add(&transport->outbox, &item);
}

static void send_answer(rk_message_transport *transport, const rk_outgoing *item) {
    if ((int)item->seat == transport->recovery->seat) {
        fill(transport, &item->frame, item->held, item->bytes);
    } else {
        rk_outbox_add(&transport->outbox, item);
    }
}

static void answer(rk_message_transport *transport, const rk_pending_fetch *pending,
                   const rk_message *message) {
    rk_outgoing item = {.seat = pending->seat,
                        .frame = {.kind = RK_FRAME_MESSAGE,
                                  .flags = message ? 0 : FLAG_EVICTED,
                                  .position = pending->id}};
    if (message) {
        uint64_t skipped = pending->message.number - message->number;
        rk_arena_ref(&transport->journal->arena, message->span);
        item.held = message->span;
        item.bytes = (rk_span){message->span.offset + skipped, message->span.length - skipped};
        item.frame.length = item.bytes.length;
        item.frame.calls = message->calls;
        item.frame.signature = message->signature;
        item.frame.flags = message->is_nccl_marker ? FLAG_NCCL_MARKER : 0;
    }
    send_answer(transport, &item);
}

/* Returns false if it has to wait. */
static bool try_answer(rk_message_transport *transport, const rk_pending_fetch *pending) {
    const rk_message_id *message = &pending->message;
    if (message->segment == RK_VOTE_SEGMENT) {
        return false;
    }
    rk_message_log *message_log = rk_journal_message_log(transport->journal, message->segment);
    if (message->stream.channel == RK_PROGRESS_CHANNEL) {
        uint64_t calls = message_log ? rk_message_log_progress(message_log, message->stream.to) : 0;
        answer(transport, pending, &(rk_message){.number = message->number, .calls = calls});
        return true;
    }
    if (!message_log) {
        /* A relay's last fetch, or a dead trainer's, is from a segment that is over. */
        return message->segment < rk_journal_segment(transport->journal);
    }
    rk_message_stream *stream = rk_message_log_stream(message_log, message->stream);
    rk_message_log_mark_fetched(message_log, stream, message->number);
    if (message->number >= stream->end) {
        note_progress(transport, message, message->stream.to, RK_MAX(pending->calls, 1) - 1);
        return false;
    }
    note_progress(transport, message, message->stream.to, pending->calls);
    answer(transport, pending, rk_message_stream_find(stream, message->number));
    return true;
}

/* The world's votes have a relay's channel, so only the segment tells those two apart. */
static bool are_on_one_stream(const rk_pending_fetch *a, const rk_pending_fetch *b) {
    return a->seat == b->seat &&
           (a->message.segment == RK_VOTE_SEGMENT) == (b->message.segment == RK_VOTE_SEGMENT) &&
           memcmp(&a->message.stream, &b->message.stream, sizeof(rk_stream_id)) == 0;
}

/* A rank has one fetch open on a stream, so an earlier one is from a session that is over. */
static void receive_fetch(rk_message_transport *transport, const rk_pending_fetch *pending) {
    if (try_answer(transport, pending)) {
        return;
    }
    size_t i = 0;
    while (i < transport->pending_count && !are_on_one_stream(&transport->pending[i], pending)) {
        i++;
    }
    transport->pending_count += i == transport->pending_count;
    transport->pending = rk_grow(transport->pending, &transport->pending_capacity,
                                 transport->pending_count, sizeof *pending);
    transport->pending[i] = *pending;
}

void rk_transport_retry_pending(rk_message_transport *transport) {
    size_t kept = 0;
    for (size_t i = 0; i < transport->pending_count; i++) {
        if (!try_answer(transport, &transport->pending[i])) {
            transport->pending[kept++] = transport->pending[i];
        }
    }
    transport->pending_count = kept;
}

reknit_status rk_transport_give_vote(rk_message_transport *transport, const rk_fetch *own,
                                     const void *vote, size_t size, uint32_t *given,
                                     rk_error *error) {
    const rk_stream_id *stream = &own->message.stream;
    rk_message message = {.number = own->message.number, .signature = own->call};
    size_t kept = 0;
    for (size_t i = 0; i < transport->pending_count; i++) {
        const rk_message_id *asked = &transport->pending[i].message;
        if (asked->segment != RK_VOTE_SEGMENT || asked->stream.channel != stream->channel ||
            asked->stream.from != stream->to || asked->number != message.number) {
            transport->pending[kept++] = transport->pending[i];
            continue;
        }
        if (message.span.length == 0) { /* nothing has been moved yet, should this fail */
            RK_TRY(rk_journal_alloc(transport->journal, size, &message.span, error));
            memcpy(rk_journal_bytes(transport->journal, message.span), vote, size);
        }
        answer(transport, &transport->pending[i], &message);
    }
    *given = (uint32_t)(transport->pending_count - kept);
    transport->pending_count = kept;
    rk_arena_unref(&transport->journal->arena, &message.span);
    return REKNIT_OK;
}

const rk_pending_fetch *rk_transport_pending_fetches(const rk_message_transport *transport,
                                                     size_t *count) {
    *count = transport->pending_count;
    return transport->pending;
}

static void keep_state_request(rk_message_transport *transport, const rk_state_request *request) {
    transport->state_requests =
        rk_grow(transport->state_requests, &transport->state_request_capacity,
                transport->state_request_count + 1, sizeof *request);
    transport->state_requests[transport->state_request_count++] = *request;
}

const rk_state_request *rk_transport_next_state_request(const rk_message_transport *transport) {
    return transport->state_request_count > 0 ? transport->state_requests : NULL;
}

void rk_transport_drop_state_request(rk_message_transport *transport) {
    memmove(transport->state_requests, transport->state_requests + 1,
            --transport->state_request_count * sizeof(rk_state_request));
}

void rk_transport_answer_state(rk_message_transport *transport, const rk_state_request *request,
                               rk_range_outcome outcome, rk_span bytes) {
    rk_frame frame = {.kind = RK_FRAME_MESSAGE,
                      .flags = (uint8_t)(outcome << OUTCOME_SHIFT),
                      .position = request->id,
                      .length = bytes.length};
    send_answer(
        transport,
        &(rk_outgoing){.seat = request->seat, .frame = frame, .held = bytes, .bytes = bytes});
}

uint64_t rk_transport_unsent_bytes(const rk_message_transport *transport) {
    return rk_outbox_bytes(&transport->outbox);
}

static void send_state_fetch(rk_message_transport *transport, const rk_fetch *fetch) {
    rk_state_request request = {fetch->range, fetch->position, fetch->id, fetch->seat};
    rk_frame frame = {.kind = RK_FRAME_BORROW, .position = fetch->id};
    if ((int)fetch->seat == transport->recovery->seat) {
        keep_state_request(transport, &request);
    } else {
        rk_put_state_request(&transport->scratch, &request);
        send_request(transport, fetch->seat, frame);
    }
}

static void send_fetch(rk_message_transport *transport, const rk_fetch *fetch) {
    if (fetch->of_state) {
        send_state_fetch(transport, fetch);
        return;
    }
    const rk_recovery *recovery = transport->recovery;
    uint32_t slot = fetch->message.stream.from / recovery->processes;
    rk_pending_fetch pending = {fetch->message,           fetch->call, fetch->position, fetch->id,
                                (uint32_t)recovery->seat, fetch->calls};
    if ((int)slot == recovery->slot) {
        receive_fetch(transport, &pending);
        return;
    }
    rk_frame frame = {.kind = RK_FRAME_FETCH,
                      .position = pending.id,
                      .calls = pending.calls,
                      .signature = pending.call};
    rk_put_probe(&transport->scratch, &(rk_probe){.pending = pending});
    send_request(transport, slot, frame);
}

static void keep_probe(rk_message_transport *transport, const rk_probe *probe) {
    transport->probes = rk_grow(transport->probes, &transport->probe_capacity,
                                transport->probe_count + 1, sizeof *probe);
    transport->probes[transport->probe_count++] = *probe;
}

void rk_transport_probe(rk_message_transport *transport, const rk_probe *probe) {
    const rk_recovery *recovery = transport->recovery;
    uint32_t slot = probe->pending.message.stream.from / recovery->processes;
    if ((int)slot == recovery->slot) {
        keep_probe(transport, probe);
        return;
    }
    rk_frame frame = {
        .kind = RK_FRAME_PROBE, .position = probe->pending.id, .signature = probe->pending.call};
    rk_put_probe(&transport->scratch, probe);
    send_request(transport, slot, frame);
}

bool rk_transport_take_probe(rk_message_transport *transport, rk_probe *probe) {
    while (transport->probe_count > 0) {
        *probe = transport->probes[--transport->probe_count];
        const rk_message_id *message = &probe->pending.message;
        rk_message_log *message_log = rk_journal_message_log(transport->journal, message->segment);
        if (message_log &&
            message->number >= rk_message_log_stream(message_log, message->stream)->end) {
            return true;
        }
    }
    return false;
}

void rk_transport_fetch(rk_message_transport *transport, rk_fetch *fetch) {
    size_t index = transport->lowest_free;
    while (index < transport->fetch_count && transport->fetches[index]) {
        index++;
    }
    transport->lowest_free = index + 1;
    transport->fetch_count = RK_MAX(transport->fetch_count, index + 1);
    transport->fetches =
        (rk_fetch **)rk_grow((void *)transport->fetches, &transport->fetch_capacity,
                             transport->fetch_count, sizeof(rk_fetch *));
    transport->fetches[index] = fetch;
    fetch->id = ++transport->ids << ID_INDEX_BITS | index;
    fetch->state = RK_FETCH_OPEN;
    send_fetch(transport, fetch);
}

void rk_transport_cancel(rk_message_transport *transport, rk_fetch *fetch) {
    if (fetch->state == RK_FETCH_OPEN) {
        close_fetch(transport, fetch, RK_FETCH_NONE);
    }
    rk_arena_unref(&transport->journal->arena, &fetch->held);
    fetch->state = RK_FETCH_NONE;
}

static bool agree(const rk_signature *own, const rk_signature *senders) {
    rk_signature expected = *own;
    if (own->kind == RK_CALL_RECV) {
        expected.kind = RK_CALL_SEND;
        expected.root = senders->root;
    }
    return rk_signature_equal(&expected, senders);
}

reknit_status rk_fetch_check(const rk_fetch *fetch, rk_error *error) {
    const rk_stream_id *stream = &fetch->message.stream;
    if (fetch->state == RK_FETCH_EVICTED) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay: the messages that rank %" PRIu32
                       " sent" RK_WAS_EVICTED,
                       stream->to, stream->from);
    }
    if (fetch->state == RK_FETCH_FILLED && !agree(&fetch->call, &fetch->signature)) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "the ranks disagree: rank %" PRIu32 " called %s, and rank %" PRIu32
                       " called %s",
                       stream->from, rk_signature_describe(&fetch->signature).text, stream->to,
                       rk_signature_describe(&fetch->call).text);
    }
    return REKNIT_OK;
}

void rk_transport_enter_epoch(rk_message_transport *transport) {
    rk_arena *arena = &transport->journal->arena;
    rk_outbox_clear(&transport->outbox);
    transport->pending_count = transport->probe_count = 0;
    transport->state_request_count = 0;
    for (size_t seat = 0; seat < RK_MAX_SEATS; seat++) {
        if (transport->seats[seat].has_place) {
            rk_arena_unref(arena, &transport->seats[seat].place);
            transport->seats[seat].has_place = false;
        }
    }
    for (size_t i = 0; i < transport->fetch_count; i++) {
        if (transport->fetches[i]) {
            send_fetch(transport, transport->fetches[i]);
        }
    }
}

static void receive_request(rk_message_transport *transport, const rk_frame *frame,
                            const uint8_t *payload, uint32_t seat) {
    rk_reader reader = rk_reader_of(payload, RK_REQUEST_SIZE);
    if (frame->kind == RK_FRAME_BORROW) {
        rk_state_request request = {.id = frame->position, .seat = seat};
        rk_get_state_request(&reader, &request);
        keep_state_request(transport, &request);
        return;
    }
    rk_probe probe = {
        .pending = {
            .call = frame->signature, .id = frame->position, .seat = seat, .calls = frame->calls}};
    rk_get_probe(&reader, &probe);
    if (frame->kind == RK_FRAME_PROBE) {
        keep_probe(transport, &probe);
    } else {
        receive_fetch(transport, &probe.pending);
    }
}

static reknit_status receive_frames(rk_message_transport *transport, uint32_t seat, bool *moved,
                                    rk_error *error) {
    uint32_t link = rk_mesh_side_link(transport->mesh, seat);
    peer_state *peer = &transport->seats[seat];
    for (const rk_frame *next; (next = rk_mesh_peek(transport->mesh, link));) {
        rk_frame frame = *next;
        bool is_request = (frame.kind == RK_FRAME_FETCH || frame.kind == RK_FRAME_PROBE ||
                           frame.kind == RK_FRAME_BORROW) &&
                          frame.length == RK_REQUEST_SIZE;
        if (!is_request && frame.kind != RK_FRAME_MESSAGE) {
            return RK_FAIL(error, REKNIT_FAILED,
                           "seat %" PRIu32 " sent what was not asked for, which is a bug in Reknit",
                           seat);
        }
        if (!is_request && !peer->has_place) {
            RK_TRY(rk_journal_alloc(transport->journal, frame.length, &peer->place, error));
            peer->has_place = true;
        }
        uint8_t *place =
            is_request ? peer->request : rk_journal_bytes(transport->journal, peer->place);
        if (!rk_mesh_receive(transport->mesh, link, place)) {
            break;
        }
        if (is_request) {
            receive_request(transport, &frame, peer->request, seat);
        } else {
            peer->has_place = false;
            fill(transport, &frame, peer->place, peer->place);
        }
        *moved = true;
    }
    return REKNIT_OK;
}

reknit_status rk_transport_drive(rk_message_transport *transport, bool *moved, rk_error *error) {
    size_t count;
    const uint32_t *callers = rk_mesh_side_callers(transport->mesh, &count);
    for (size_t i = 0; i < count; i++) {
        RK_TRY(receive_frames(transport, callers[i], moved, error));
    }
    rk_outbox_send(&transport->outbox, moved);
    return REKNIT_OK;
}
