#include "messages/transport.h"

#include <inttypes.h>

#include "base/memory.h"
#include "net/data/frame_kinds.h"

enum {
    WANT_SIZE = 48,
    TICKET_INDEX_BITS = 24, /* the rest tell a ticket from earlier ones with its index */
    FLAG_EVICTED = 1,
    FLAG_RECEIPT = 2,
};

/* A frame that waits for its link. */
typedef struct {
    uint32_t seat;
    rk_frame frame;
    rk_probe asked; /* the payload of a probe, or with only its want that of an order */
    rk_span held;
    rk_span bytes;
} outgoing;

/* The payload on its way in from one seat. */
typedef struct {
    bool has_place;
    rk_span place;
    uint8_t want[WANT_SIZE];
    uint64_t blocked_in_turn; /* the last in which the link to it took no more */
} correspondent;

struct rk_message_transport {
    rk_journal *journal;
    rk_mesh *mesh;

    rk_fetch **orders; /* by index; NULL for a free one */
    size_t order_capacity;
    size_t order_count;
    size_t lowest_free;
    uint64_t tickets;

    rk_pending_fetch *wants;
    size_t want_capacity;
    size_t want_count;

    rk_ephemeral_message *ephemerals;

    rk_probe *probes;
    size_t probe_capacity;
    size_t probe_count;

    outgoing *outbox;
    size_t outbox_capacity;
    size_t outbox_count;
    uint64_t turn;

    rk_buffer scratch;
    correspondent seats[RK_MAX_SEATS];
};

rk_message_transport *rk_transport_create(rk_journal *journal, rk_mesh *mesh) {
    rk_message_transport *transport = rk_allocate(1, sizeof *transport);
    transport->journal = journal;
    transport->mesh = mesh;
    return transport;
}

static size_t index_of(uint64_t ticket) {
    return ticket & ((1U << TICKET_INDEX_BITS) - 1);
}

static void close_order(rk_message_transport *transport, rk_fetch *order, rk_fetch_state state) {
    size_t index = index_of(order->ticket);
    transport->orders[index] = NULL;
    transport->lowest_free = RK_MIN(transport->lowest_free, index);
    order->state = state;
}

/* Takes the answer's span over. Its order may have been cancelled. */
static void fill(rk_message_transport *transport, const rk_frame *frame, rk_span held,
                 rk_span bytes) {
    size_t index = index_of(frame->position);
    rk_fetch *order = index < transport->order_count ? transport->orders[index] : NULL;
    if (!order || order->ticket != frame->position) {
        rk_arena_unref(&transport->journal->arena, &held);
        return;
    }
    close_order(transport, order, frame->flags & FLAG_EVICTED ? RK_FETCH_EVICTED : RK_FETCH_FILLED);
    order->signature = frame->signature;
    order->is_receipt = frame->flags & FLAG_RECEIPT;
    order->held = held;
    order->bytes = bytes;
}

static void enqueue(rk_message_transport *transport, const outgoing *item) {
    transport->outbox = rk_grow(transport->outbox, &transport->outbox_capacity,
                                transport->outbox_count + 1, sizeof *item);
    transport->outbox[transport->outbox_count++] = *item;
}

static void answer(rk_message_transport *transport, const rk_pending_fetch *want,
                   const rk_message *message) {
    outgoing item = {.seat = want->seat,
                     .frame = {.kind = RK_FRAME_MESSAGE,
                               .flags = message ? 0 : FLAG_EVICTED,
                               .position = want->ticket}};
    if (message) {
        uint64_t skipped = want->message.number - message->number;
        rk_arena_ref(&transport->journal->arena, message->span);
        item.held = message->span;
        item.bytes = (rk_span){message->span.offset + skipped, message->span.length - skipped};
        item.frame.length = item.bytes.length;
        item.frame.signature = message->signature;
        item.frame.flags = message->is_receipt ? FLAG_RECEIPT : 0;
    }
    if ((int)want->seat == transport->journal->recovery->seat) {
        fill(transport, &item.frame, item.held, item.bytes);
    } else {
        enqueue(transport, &item);
    }
}

static bool settle_from_ephemerals(rk_message_transport *transport, const rk_pending_fetch *want) {
    const rk_message_id *message = &want->message;
    for (const rk_ephemeral_message *ephemeral = transport->ephemerals; ephemeral;
         ephemeral = ephemeral->next) {
        if (ephemeral->channel == message->line.channel && ephemeral->from == message->line.from &&
            ephemeral->message.number == message->number) {
            answer(transport, want, &ephemeral->message);
            return true;
        }
    }
    return false;
}

/* Returns false if it has to wait. */
static bool settle(rk_message_transport *transport, const rk_pending_fetch *want) {
    const rk_message_id *message = &want->message;
    if (message->segment == RK_EPHEMERAL_SEGMENT) {
        return settle_from_ephemerals(transport, want);
    }
    rk_message_log *message_log = rk_journal_message_log(transport->journal, message->segment);
    if (!message_log) {
        /* A stream's last order, or a dead trainer's, is from a stretch that is over. */
        return message->segment < rk_journal_segment(transport->journal);
    }
    rk_message_stream *line = rk_message_log_stream(message_log, message->line);
    rk_message_log_mark_fetched(message_log, line, message->number);
    if (message->number >= line->end) {
        return false;
    }
    answer(transport, want, rk_message_stream_find(line, message->number));
    return true;
}

/* A rank has one order open on a line, so an earlier one is from a life that is over. */
static void take_want(rk_message_transport *transport, const rk_pending_fetch *want) {
    if (settle(transport, want)) {
        return;
    }
    size_t i = 0;
    while (i < transport->want_count && (transport->wants[i].seat != want->seat ||
                                         memcmp(&transport->wants[i].message.line,
                                                &want->message.line, sizeof(rk_stream_id)) != 0)) {
        i++;
    }
    transport->want_count += i == transport->want_count;
    transport->wants =
        rk_grow(transport->wants, &transport->want_capacity, transport->want_count, sizeof *want);
    transport->wants[i] = *want;
}

void rk_transport_review(rk_message_transport *transport) {
    size_t kept = 0;
    for (size_t i = 0; i < transport->want_count; i++) {
        if (!settle(transport, &transport->wants[i])) {
            transport->wants[kept++] = transport->wants[i];
        }
    }
    transport->want_count = kept;
}

void rk_transport_publish(rk_message_transport *transport, rk_ephemeral_message *ephemeral) {
    ephemeral->next = transport->ephemerals;
    transport->ephemerals = ephemeral;
    rk_transport_review(transport);
}

void rk_transport_unpublish(rk_message_transport *transport,
                            const rk_ephemeral_message *ephemeral) {
    rk_ephemeral_message **link = &transport->ephemerals;
    while (*link != ephemeral) {
        link = &(*link)->next;
    }
    *link = ephemeral->next;
}

const rk_pending_fetch *rk_transport_pending_fetches(const rk_message_transport *transport,
                                                     size_t *count) {
    *count = transport->want_count;
    return transport->wants;
}

static void send_order(rk_message_transport *transport, const rk_fetch *order) {
    const rk_recovery *recovery = transport->journal->recovery;
    uint32_t slot = order->message.line.from / recovery->processes;
    rk_pending_fetch want = {order->message, order->call, order->position, order->ticket,
                             (uint32_t)recovery->seat};
    if ((int)slot == recovery->slot) {
        take_want(transport, &want);
        return;
    }
    rk_frame frame = {.kind = RK_FRAME_FETCH,
                      .position = want.ticket,
                      .length = WANT_SIZE,
                      .signature = want.call};
    enqueue(transport, &(outgoing){.seat = slot, .frame = frame, .asked.want = want});
}

static void keep_probe(rk_message_transport *transport, const rk_probe *probe) {
    transport->probes = rk_grow(transport->probes, &transport->probe_capacity,
                                transport->probe_count + 1, sizeof *probe);
    transport->probes[transport->probe_count++] = *probe;
}

void rk_transport_probe(rk_message_transport *transport, const rk_probe *probe) {
    const rk_recovery *recovery = transport->journal->recovery;
    uint32_t slot = probe->want.message.line.from / recovery->processes;
    if ((int)slot == recovery->slot) {
        keep_probe(transport, probe);
        return;
    }
    rk_frame frame = {.kind = RK_FRAME_PROBE,
                      .position = probe->want.ticket,
                      .length = WANT_SIZE,
                      .signature = probe->want.call};
    enqueue(transport, &(outgoing){.seat = slot, .frame = frame, .asked = *probe});
}

bool rk_transport_take_probe(rk_message_transport *transport, rk_probe *probe) {
    while (transport->probe_count > 0) {
        *probe = transport->probes[--transport->probe_count];
        const rk_message_id *message = &probe->want.message;
        rk_message_log *message_log = rk_journal_message_log(transport->journal, message->segment);
        if (message_log &&
            message->number >= rk_message_log_stream(message_log, message->line)->end) {
            return true;
        }
    }
    return false;
}

void rk_transport_fetch(rk_message_transport *transport, rk_fetch *order) {
    size_t index = transport->lowest_free;
    while (index < transport->order_count && transport->orders[index]) {
        index++;
    }
    transport->lowest_free = index + 1;
    transport->order_count = RK_MAX(transport->order_count, index + 1);
    transport->orders = (rk_fetch **)rk_grow((void *)transport->orders, &transport->order_capacity,
                                             transport->order_count, sizeof(rk_fetch *));
    transport->orders[index] = order;
    order->ticket = ++transport->tickets << TICKET_INDEX_BITS | index;
    order->state = RK_FETCH_OPEN;
    send_order(transport, order);
}

void rk_transport_cancel(rk_message_transport *transport, rk_fetch *order) {
    if (order->state == RK_FETCH_OPEN) {
        close_order(transport, order, RK_FETCH_NONE);
    }
    rk_arena_unref(&transport->journal->arena, &order->held);
    order->state = RK_FETCH_NONE;
}

static bool agree(const rk_signature *own, const rk_signature *senders) {
    rk_signature expected = *own;
    if (own->kind == RK_CALL_RECV) {
        expected.kind = RK_CALL_SEND;
        expected.root = senders->root;
    }
    return rk_signature_equal(&expected, senders);
}

reknit_status rk_fetch_check(const rk_fetch *order, rk_error *error) {
    const rk_stream_id *line = &order->message.line;
    if (order->state == RK_FETCH_EVICTED) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay: the messages that rank %" PRIu32
                       " sent" RK_WAS_EVICTED,
                       line->to, line->from);
    }
    if (order->state == RK_FETCH_FILLED && !agree(&order->call, &order->signature)) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "the ranks disagree: rank %" PRIu32 " called %s, and rank %" PRIu32
                       " called %s",
                       line->from, rk_signature_describe(&order->signature).text, line->to,
                       rk_signature_describe(&order->call).text);
    }
    return REKNIT_OK;
}

void rk_transport_enter(rk_message_transport *transport) {
    rk_arena *arena = &transport->journal->arena;
    for (size_t i = 0; i < transport->outbox_count; i++) {
        rk_arena_unref(arena, &transport->outbox[i].held);
    }
    transport->outbox_count = transport->want_count = transport->probe_count = 0;
    for (size_t seat = 0; seat < RK_MAX_SEATS; seat++) {
        if (transport->seats[seat].has_place) {
            rk_arena_unref(arena, &transport->seats[seat].place);
            transport->seats[seat].has_place = false;
        }
    }
    for (size_t i = 0; i < transport->order_count; i++) {
        if (transport->orders[i]) {
            send_order(transport, transport->orders[i]);
        }
    }
}

static const void *payload_of(rk_message_transport *transport, const outgoing *item) {
    if (item->frame.kind == RK_FRAME_MESSAGE) {
        return rk_journal_bytes(transport->journal, item->bytes);
    }
    const rk_message_id *message = &item->asked.want.message;
    rk_buffer *bytes = &transport->scratch;
    rk_buffer_clear(bytes);
    rk_put_u64(bytes, message->segment);
    rk_put_u64(bytes, message->line.channel);
    rk_put_u32(bytes, message->line.from);
    rk_put_u32(bytes, message->line.to);
    rk_put_u64(bytes, message->number);
    rk_put_u64(bytes, item->asked.want.position);
    rk_put_u32(bytes, item->asked.origin);
    rk_put_u32(bytes, item->asked.hops);
    return bytes->data;
}

static void take_question(rk_message_transport *transport, const rk_frame *frame,
                          const uint8_t *payload, uint32_t seat) {
    rk_reader reader = rk_reader_of(payload, WANT_SIZE);
    rk_pending_fetch want = {.call = frame->signature, .ticket = frame->position, .seat = seat};
    want.message.segment = rk_get_u64(&reader);
    want.message.line.channel = rk_get_u64(&reader);
    want.message.line.from = rk_get_u32(&reader);
    want.message.line.to = rk_get_u32(&reader);
    want.message.number = rk_get_u64(&reader);
    want.position = rk_get_u64(&reader);
    rk_probe probe = {.want = want};
    probe.origin = rk_get_u32(&reader);
    probe.hops = rk_get_u32(&reader);
    if (frame->kind == RK_FRAME_PROBE) {
        keep_probe(transport, &probe);
    } else {
        take_want(transport, &want);
    }
}

static void send_frames(rk_message_transport *transport, bool *moved) {
    size_t kept = 0;
    transport->turn++;
    for (size_t i = 0; i < transport->outbox_count; i++) {
        outgoing *item = &transport->outbox[i];
        correspondent *peer = &transport->seats[item->seat];
        if (peer->blocked_in_turn != transport->turn &&
            rk_mesh_send(transport->mesh, rk_mesh_side_link(transport->mesh, item->seat),
                         &item->frame, payload_of(transport, item))) {
            rk_arena_unref(&transport->journal->arena, &item->held);
            *moved = true;
        } else {
            peer->blocked_in_turn = transport->turn;
            transport->outbox[kept++] = *item;
        }
    }
    transport->outbox_count = kept;
}

static reknit_status receive_frames(rk_message_transport *transport, uint32_t seat, bool *moved,
                                    rk_error *error) {
    uint32_t link = rk_mesh_side_link(transport->mesh, seat);
    correspondent *peer = &transport->seats[seat];
    for (const rk_frame *next; (next = rk_mesh_peek(transport->mesh, link));) {
        rk_frame frame = *next;
        bool is_question = (frame.kind == RK_FRAME_FETCH || frame.kind == RK_FRAME_PROBE) &&
                           frame.length == WANT_SIZE;
        if (!is_question && frame.kind != RK_FRAME_MESSAGE) {
            return RK_FAIL(error, REKNIT_FAILED,
                           "seat %" PRIu32 " sent what was not ordered, which is a bug in Reknit",
                           seat);
        }
        if (!is_question && !peer->has_place) {
            RK_TRY(rk_journal_alloc(transport->journal, frame.length, &peer->place, error));
            peer->has_place = true;
        }
        uint8_t *place =
            is_question ? peer->want : rk_journal_bytes(transport->journal, peer->place);
        if (!rk_mesh_receive(transport->mesh, link, place)) {
            break;
        }
        if (is_question) {
            take_question(transport, &frame, peer->want, seat);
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
    send_frames(transport, moved);
    return REKNIT_OK;
}
