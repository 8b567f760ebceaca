/* The frames that wait for their links. Those to one seat keep their order. */
#pragma once

#include "messages/request_codec.h"

typedef struct {
    uint32_t seat;
    rk_frame frame;
    rk_span held;                     /* a message's span, which the outbox takes over */
    rk_span bytes;                    /* within that */
    uint8_t request[RK_REQUEST_SIZE]; /* the payload of any other frame */
} rk_outgoing;

/* The caller sets the first two fields. */
typedef struct {
    rk_journal *journal;
    rk_mesh *mesh;
    rk_outgoing *items;
    size_t capacity;
    size_t count;
    uint64_t turn;
    uint64_t blocked_in_turn[RK_MAX_SEATS]; /* the last in which that link took no more */
} rk_outbox;

void rk_outbox_add(rk_outbox *outbox, const rk_outgoing *item);

/* Sends what the links take without waiting, and sets *moved if that was anything. */
void rk_outbox_send(rk_outbox *outbox, bool *moved);

void rk_outbox_clear(rk_outbox *outbox);

/* Of its messages. */
uint64_t rk_outbox_bytes(const rk_outbox *outbox);
