#include "daemon/post.h"

#include <inttypes.h>

#include "base/memory.h"
#include "daemon/frames.h"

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

struct rk_post {
    rk_journal *journal;
    rk_mesh *mesh;

    rk_order **orders; /* by index; NULL for a free one */
    size_t order_capacity;
    size_t order_count;
    size_t lowest_free;
    uint64_t tickets;

    rk_want *wants;
    size_t want_capacity;
    size_t want_count;

    rk_poster *posters;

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

rk_post *rk_post_create(rk_journal *journal, rk_mesh *mesh) {
    rk_post *post = rk_allocate(1, sizeof *post);
    post->journal = journal;
    post->mesh = mesh;
    return post;
}

static size_t index_of(uint64_t ticket) {
    return ticket & ((1U << TICKET_INDEX_BITS) - 1);
}

static void close_order(rk_post *post, rk_order *order, rk_order_state state) {
    size_t index = index_of(order->ticket);
    post->orders[index] = NULL;
    post->lowest_free = RK_MIN(post->lowest_free, index);
    order->state = state;
}

/* Takes the answer's span over. Its order may have been cancelled. */
static void fill(rk_post *post, const rk_frame *frame, rk_span held, rk_span bytes) {
    size_t index = index_of(frame->position);
    rk_order *order = index < post->order_count ? post->orders[index] : NULL;
    if (!order || order->ticket != frame->position) {
        rk_arena_give(&post->journal->arena, &held);
        return;
    }
    close_order(post, order, frame->flags & FLAG_EVICTED ? RK_ORDER_EVICTED : RK_ORDER_FILLED);
    order->signature = frame->signature;
    order->is_receipt = frame->flags & FLAG_RECEIPT;
    order->held = held;
    order->bytes = bytes;
}

static void enqueue(rk_post *post, const outgoing *item) {
    post->outbox =
        rk_grow(post->outbox, &post->outbox_capacity, post->outbox_count + 1, sizeof *item);
    post->outbox[post->outbox_count++] = *item;
}

static void answer(rk_post *post, const rk_want *want, const rk_letter *letter) {
    outgoing item = {.seat = want->seat,
                     .frame = {.kind = RK_FRAME_MESSAGE,
                               .flags = letter ? 0 : FLAG_EVICTED,
                               .position = want->ticket}};
    if (letter) {
        uint64_t skipped = want->message.number - letter->number;
        rk_arena_share(&post->journal->arena, letter->span);
        item.held = letter->span;
        item.bytes = (rk_span){letter->span.offset + skipped, letter->span.length - skipped};
        item.frame.length = item.bytes.length;
        item.frame.signature = letter->signature;
        item.frame.flags = letter->is_receipt ? FLAG_RECEIPT : 0;
    }
    if ((int)want->seat == post->journal->ledger->seat) {
        fill(post, &item.frame, item.held, item.bytes);
    } else {
        enqueue(post, &item);
    }
}

static bool settle_from_posters(rk_post *post, const rk_want *want) {
    const rk_message_id *message = &want->message;
    for (const rk_poster *poster = post->posters; poster; poster = poster->next) {
        if (poster->channel == message->line.channel && poster->from == message->line.from &&
            poster->letter.number == message->number) {
            answer(post, want, &poster->letter);
            return true;
        }
    }
    return false;
}

/* Returns false if it has to wait. */
static bool settle(rk_post *post, const rk_want *want) {
    const rk_message_id *message = &want->message;
    if (message->stretch == RK_POSTER_STRETCH) {
        return settle_from_posters(post, want);
    }
    rk_letters *letters = rk_journal_letters(post->journal, message->stretch);
    if (!letters) {
        /* A stream's last order, or a dead trainer's, is from a stretch that is over. */
        return message->stretch < rk_journal_stretch(post->journal);
    }
    rk_line *line = rk_letters_line(letters, message->line);
    rk_letters_mark_fetched(letters, line, message->number);
    if (message->number >= line->end) {
        return false;
    }
    answer(post, want, rk_line_find(line, message->number));
    return true;
}

/* A rank has one order open on a line, so an earlier one is from a life that is over. */
static void take_want(rk_post *post, const rk_want *want) {
    if (settle(post, want)) {
        return;
    }
    size_t i = 0;
    while (i < post->want_count &&
           (post->wants[i].seat != want->seat ||
            memcmp(&post->wants[i].message.line, &want->message.line, sizeof(rk_line_id)) != 0)) {
        i++;
    }
    post->want_count += i == post->want_count;
    post->wants = rk_grow(post->wants, &post->want_capacity, post->want_count, sizeof *want);
    post->wants[i] = *want;
}

void rk_post_review(rk_post *post) {
    size_t kept = 0;
    for (size_t i = 0; i < post->want_count; i++) {
        if (!settle(post, &post->wants[i])) {
            post->wants[kept++] = post->wants[i];
        }
    }
    post->want_count = kept;
}

void rk_post_show(rk_post *post, rk_poster *poster) {
    poster->next = post->posters;
    post->posters = poster;
    rk_post_review(post);
}

void rk_post_take_down(rk_post *post, const rk_poster *poster) {
    rk_poster **link = &post->posters;
    while (*link != poster) {
        link = &(*link)->next;
    }
    *link = poster->next;
}

const rk_want *rk_post_wants(const rk_post *post, size_t *count) {
    *count = post->want_count;
    return post->wants;
}

static void send_order(rk_post *post, const rk_order *order) {
    const rk_ledger *ledger = post->journal->ledger;
    uint32_t slot = order->message.line.from / ledger->processes;
    rk_want want = {order->message, order->call, order->position, order->ticket,
                    (uint32_t)ledger->seat};
    if ((int)slot == ledger->slot) {
        take_want(post, &want);
        return;
    }
    rk_frame frame = {.kind = RK_FRAME_ORDER,
                      .position = want.ticket,
                      .length = WANT_SIZE,
                      .signature = want.call};
    enqueue(post, &(outgoing){.seat = slot, .frame = frame, .asked.want = want});
}

static void keep_probe(rk_post *post, const rk_probe *probe) {
    post->probes =
        rk_grow(post->probes, &post->probe_capacity, post->probe_count + 1, sizeof *probe);
    post->probes[post->probe_count++] = *probe;
}

void rk_post_probe(rk_post *post, const rk_probe *probe) {
    const rk_ledger *ledger = post->journal->ledger;
    uint32_t slot = probe->want.message.line.from / ledger->processes;
    if ((int)slot == ledger->slot) {
        keep_probe(post, probe);
        return;
    }
    rk_frame frame = {.kind = RK_FRAME_PROBE,
                      .position = probe->want.ticket,
                      .length = WANT_SIZE,
                      .signature = probe->want.call};
    enqueue(post, &(outgoing){.seat = slot, .frame = frame, .asked = *probe});
}

bool rk_post_take_probe(rk_post *post, rk_probe *probe) {
    while (post->probe_count > 0) {
        *probe = post->probes[--post->probe_count];
        const rk_message_id *message = &probe->want.message;
        rk_letters *letters = rk_journal_letters(post->journal, message->stretch);
        if (letters && message->number >= rk_letters_line(letters, message->line)->end) {
            return true;
        }
    }
    return false;
}

void rk_post_order(rk_post *post, rk_order *order) {
    size_t index = post->lowest_free;
    while (index < post->order_count && post->orders[index]) {
        index++;
    }
    post->lowest_free = index + 1;
    post->order_count = RK_MAX(post->order_count, index + 1);
    post->orders = (rk_order **)rk_grow((void *)post->orders, &post->order_capacity,
                                        post->order_count, sizeof(rk_order *));
    post->orders[index] = order;
    order->ticket = ++post->tickets << TICKET_INDEX_BITS | index;
    order->state = RK_ORDER_OPEN;
    send_order(post, order);
}

void rk_post_cancel(rk_post *post, rk_order *order) {
    if (order->state == RK_ORDER_OPEN) {
        close_order(post, order, RK_ORDER_NONE);
    }
    rk_arena_give(&post->journal->arena, &order->held);
    order->state = RK_ORDER_NONE;
}

static bool agree(const rk_signature *own, const rk_signature *senders) {
    rk_signature expected = *own;
    if (own->kind == RK_CALL_RECV) {
        expected.kind = RK_CALL_SEND;
        expected.root = senders->root;
    }
    return rk_signature_equal(&expected, senders);
}

reknit_status rk_order_check(const rk_order *order, rk_error *error) {
    const rk_line_id *line = &order->message.line;
    if (order->state == RK_ORDER_EVICTED) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay: the messages that rank %" PRIu32
                       " sent" RK_WAS_EVICTED,
                       line->to, line->from);
    }
    if (order->state == RK_ORDER_FILLED && !agree(&order->call, &order->signature)) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "the ranks disagree: rank %" PRIu32 " called %s, and rank %" PRIu32
                       " called %s",
                       line->from, rk_signature_describe(&order->signature).text, line->to,
                       rk_signature_describe(&order->call).text);
    }
    return REKNIT_OK;
}

void rk_post_enter(rk_post *post) {
    rk_arena *arena = &post->journal->arena;
    for (size_t i = 0; i < post->outbox_count; i++) {
        rk_arena_give(arena, &post->outbox[i].held);
    }
    post->outbox_count = post->want_count = post->probe_count = 0;
    for (size_t seat = 0; seat < RK_MAX_SEATS; seat++) {
        if (post->seats[seat].has_place) {
            rk_arena_give(arena, &post->seats[seat].place);
            post->seats[seat].has_place = false;
        }
    }
    for (size_t i = 0; i < post->order_count; i++) {
        if (post->orders[i]) {
            send_order(post, post->orders[i]);
        }
    }
}

static const void *payload_of(rk_post *post, const outgoing *item) {
    if (item->frame.kind == RK_FRAME_MESSAGE) {
        return rk_journal_bytes(post->journal, item->bytes);
    }
    const rk_message_id *message = &item->asked.want.message;
    rk_buffer *bytes = &post->scratch;
    rk_buffer_clear(bytes);
    rk_put_u64(bytes, message->stretch);
    rk_put_u64(bytes, message->line.channel);
    rk_put_u32(bytes, message->line.from);
    rk_put_u32(bytes, message->line.to);
    rk_put_u64(bytes, message->number);
    rk_put_u64(bytes, item->asked.want.position);
    rk_put_u32(bytes, item->asked.origin);
    rk_put_u32(bytes, item->asked.hops);
    return bytes->data;
}

static void take_question(rk_post *post, const rk_frame *frame, const uint8_t *payload,
                          uint32_t seat) {
    rk_reader reader = rk_reader_of(payload, WANT_SIZE);
    rk_want want = {.call = frame->signature, .ticket = frame->position, .seat = seat};
    want.message.stretch = rk_get_u64(&reader);
    want.message.line.channel = rk_get_u64(&reader);
    want.message.line.from = rk_get_u32(&reader);
    want.message.line.to = rk_get_u32(&reader);
    want.message.number = rk_get_u64(&reader);
    want.position = rk_get_u64(&reader);
    rk_probe probe = {.want = want};
    probe.origin = rk_get_u32(&reader);
    probe.hops = rk_get_u32(&reader);
    if (frame->kind == RK_FRAME_PROBE) {
        keep_probe(post, &probe);
    } else {
        take_want(post, &want);
    }
}

static void send_frames(rk_post *post, bool *moved) {
    size_t kept = 0;
    post->turn++;
    for (size_t i = 0; i < post->outbox_count; i++) {
        outgoing *item = &post->outbox[i];
        correspondent *peer = &post->seats[item->seat];
        if (peer->blocked_in_turn != post->turn &&
            rk_mesh_send(post->mesh, rk_mesh_side_link(post->mesh, item->seat), &item->frame,
                         payload_of(post, item))) {
            rk_arena_give(&post->journal->arena, &item->held);
            *moved = true;
        } else {
            peer->blocked_in_turn = post->turn;
            post->outbox[kept++] = *item;
        }
    }
    post->outbox_count = kept;
}

static reknit_status receive_frames(rk_post *post, uint32_t seat, bool *moved, rk_error *error) {
    uint32_t link = rk_mesh_side_link(post->mesh, seat);
    correspondent *peer = &post->seats[seat];
    for (const rk_frame *next; (next = rk_mesh_peek(post->mesh, link));) {
        rk_frame frame = *next;
        bool is_question = (frame.kind == RK_FRAME_ORDER || frame.kind == RK_FRAME_PROBE) &&
                           frame.length == WANT_SIZE;
        if (!is_question && frame.kind != RK_FRAME_MESSAGE) {
            return RK_FAIL(error, REKNIT_FAILED,
                           "seat %" PRIu32 " sent what was not ordered, which is a bug in Reknit",
                           seat);
        }
        if (!is_question && !peer->has_place) {
            RK_TRY(rk_journal_take(post->journal, frame.length, &peer->place, error));
            peer->has_place = true;
        }
        uint8_t *place = is_question ? peer->want : rk_journal_bytes(post->journal, peer->place);
        if (!rk_mesh_receive(post->mesh, link, place)) {
            break;
        }
        if (is_question) {
            take_question(post, &frame, peer->want, seat);
        } else {
            peer->has_place = false;
            fill(post, &frame, peer->place, peer->place);
        }
        *moved = true;
    }
    return REKNIT_OK;
}

reknit_status rk_post_drive(rk_post *post, bool *moved, rk_error *error) {
    size_t count;
    const uint32_t *callers = rk_mesh_side_callers(post->mesh, &count);
    for (size_t i = 0; i < count; i++) {
        RK_TRY(receive_frames(post, callers[i], moved, error));
    }
    send_frames(post, moved);
    return REKNIT_OK;
}
