#include "net/data/frame.h"

void rk_put_frame(rk_buffer *buffer, uint64_t epoch, const rk_frame *frame) {
    rk_put_u64(buffer, epoch);
    rk_put_u8(buffer, frame->kind);
    rk_put_u8(buffer, frame->flags);
    rk_put_u64(buffer, frame->position);
    rk_put_u64(buffer, frame->calls);
    rk_put_u64(buffer, frame->length);
    rk_put_signature(buffer, &frame->signature);
}

void rk_get_frame(rk_reader *reader, uint64_t *epoch, rk_frame *frame) {
    *epoch = rk_get_u64(reader);
    frame->kind = rk_get_u8(reader);
    frame->flags = rk_get_u8(reader);
    frame->position = rk_get_u64(reader);
    frame->calls = rk_get_u64(reader);
    frame->length = rk_get_u64(reader);
    rk_get_signature(reader, &frame->signature);
}
