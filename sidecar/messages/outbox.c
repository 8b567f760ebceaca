#include "messages/outbox.h"

#include "base/memory.h"
#include "net/data/frame_kinds.h"

void rk_outbox_add(rk_outbox *outbox, const rk_outgoing *item) {
    outbox->items = rk_grow(outbox->items, &outbox->capacity, outbox->count + 1, sizeof *item);
    outbox->items[outbox->count++] = *item;
}

static bool send_one(const rk_outbox *outbox, const rk_outgoing *item) {
    const uint8_t *payload = item->frame.kind == RK_FRAME_MESSAGE
                                 ? rk_journal_bytes(outbox->journal, item->bytes)
                                 : item->request;
    return rk_mesh_send(outbox->mesh, rk_mesh_side_link(outbox->mesh, item->seat), &item->frame,
                        payload);
}

void rk_outbox_send(rk_outbox *outbox, bool *moved) {
    size_t kept = 0;
    outbox->turn++;
    for (size_t i = 0; i < outbox->count; i++) {
        rk_outgoing *item = &outbox->items[i];
        if (outbox->blocked_in_turn[item->seat] != outbox->turn && send_one(outbox, item)) {
            rk_arena_unref(&outbox->journal->arena, &item->held);
            *moved = true;
        } else {
            outbox->blocked_in_turn[item->seat] = outbox->turn;
            outbox->items[kept++] = *item;
        }
    }
    outbox->count = kept;
}

void rk_outbox_clear(rk_outbox *outbox) {
    for (; outbox->count > 0; outbox->count--) {
        rk_arena_unref(&outbox->journal->arena, &outbox->items[outbox->count - 1].held);
    }
}

uint64_t rk_outbox_bytes(const rk_outbox *outbox) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < outbox->count; i++) {
        bytes += outbox->items[i].bytes.length;
    }
    return bytes;
}
