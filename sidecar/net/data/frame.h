/* The header that precedes each payload on a data link. */
#pragma once

#include "base/signature.h"

/* On the wire, a frame also carries the epoch. */
typedef struct {
    uint8_t kind;  /* the caller's */
    uint8_t flags; /* the caller's */
    uint64_t position;
    uint64_t calls;  /* the caller's */
    uint64_t length; /* of the payload */
    rk_signature signature;
} rk_frame;

enum {
    RK_FRAME_HEADER_SIZE = 34 + RK_SIGNATURE_WIRE_SIZE
};

void rk_put_frame(rk_buffer *buffer, uint64_t epoch, const rk_frame *frame);
void rk_get_frame(rk_reader *reader, uint64_t *epoch, rk_frame *frame);
