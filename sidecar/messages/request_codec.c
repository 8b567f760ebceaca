#include "messages/request_codec.h"

void rk_put_state_request(rk_buffer *bytes, const rk_state_request *request) {
    const rk_state_range *range = &request->range;
    rk_put_u64(bytes, request->position);
    rk_put_u8(bytes, range->kind);
    rk_put_u8(bytes, range->compare);
    rk_put_u16(bytes, range->holder);
    rk_put_u32(bytes, range->length);
    rk_put_u64(bytes, range->key);
    rk_put_u64(bytes, range->size);
    rk_put_u64(bytes, range->offset);
    rk_put_u64(bytes, range->checksum);
}

void rk_get_state_request(rk_reader *reader, rk_state_request *request) {
    rk_state_range *range = &request->range;
    request->position = rk_get_u64(reader);
    range->kind = rk_get_u8(reader);
    range->compare = rk_get_u8(reader);
    range->holder = rk_get_u16(reader);
    range->length = rk_get_u32(reader);
    range->key = rk_get_u64(reader);
    range->size = rk_get_u64(reader);
    range->offset = rk_get_u64(reader);
    range->checksum = rk_get_u64(reader);
}

void rk_put_probe(rk_buffer *bytes, const rk_probe *probe) {
    const rk_message_id *message = &probe->pending.message;
    rk_put_u64(bytes, message->segment);
    rk_put_u64(bytes, message->stream.channel);
    rk_put_u32(bytes, message->stream.from);
    rk_put_u32(bytes, message->stream.to);
    rk_put_u64(bytes, message->number);
    rk_put_u64(bytes, probe->pending.position);
    rk_put_u32(bytes, probe->origin);
    rk_put_u32(bytes, probe->hops);
}

void rk_get_probe(rk_reader *reader, rk_probe *probe) {
    rk_message_id *message = &probe->pending.message;
    message->segment = rk_get_u64(reader);
    message->stream.channel = rk_get_u64(reader);
    message->stream.from = rk_get_u32(reader);
    message->stream.to = rk_get_u32(reader);
    message->number = rk_get_u64(reader);
    probe->pending.position = rk_get_u64(reader);
    probe->origin = rk_get_u32(reader);
    probe->hops = rk_get_u32(reader);
}
