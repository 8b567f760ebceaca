/* What one sidecar sends another. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "fuzz.h"
#include "net/data/handshake.h"
#include "net/data/receiver.h"
#include "protocol/membership/control_codec.h"

enum {
    EPOCH = 3,
    LONGEST_PAYLOAD = 1 << 16,
    NOW = 1000
};

void seed_frames(void) {
    rk_buffer seed = {0};
    rk_put_u8(&seed, 9);
    for (uint64_t length = 0; length < 20; length += 7) {
        rk_frame frame = {.length = length, .signature = {.type = REKNIT_FLOAT32, .count = 2}};
        rk_signature_set_name(&frame.signature, "loss");
        rk_put_frame(&seed, EPOCH, &frame);
        rk_put_bytes(&seed, "a payload of some length", length);
    }
    add_seed(&seed);
}

/* Appends the frames that are whole to `heard`. Returns false once the link is to be closed. */
static bool take_frames(rk_receiver *receiver, uint8_t **payload, rk_buffer *heard) {
    rk_error error;
    rk_flow flow;
    RK_ASSERT(rk_receiver_on_events(receiver, EPOLLIN, &error) == REKNIT_OK);
    while ((flow = rk_receiver_peek(receiver, &error)) == RK_FLOW_DONE) {
        rk_frame frame = receiver->frame;
        if (frame.length > LONGEST_PAYLOAD) {
            return false;
        }
        *payload = *payload ? *payload : rk_allocate(frame.length, 1);
        while ((flow = rk_receiver_receive(receiver, *payload, &error)) == RK_FLOW_YIELDED) {
        }
        if (flow != RK_FLOW_DONE) {
            break;
        }
        RK_ASSERT(is_utf8(rk_signature_describe(&frame.signature).text));
        rk_put_frame(heard, EPOCH, &frame);
        rk_put_bytes(heard, *payload, frame.length);
        free(*payload);
        *payload = NULL;
    }
    return flow != RK_FLOW_FAILED;
}

/* The first byte sets the size of the pieces in which the rest arrives. The frames that come out
 * are the bytes that went in, and no whole one is kept back. */
void fuzz_frames(const uint8_t *bytes, size_t length) {
    if (length-- == 0) {
        return;
    }
    size_t piece = 16 + 8 * (size_t)*bytes++;
    int ends[2];
    RK_ASSERT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    rk_receiver *receiver = rk_receiver_create(ends[0], EPOCH, NULL);
    rk_buffer heard = {0};
    uint8_t *payload = NULL;
    bool open = true;
    for (size_t sent = 0; open && sent < length; sent += piece) {
        RK_ASSERT(write(ends[1], bytes + sent, RK_MIN(piece, length - sent)) > 0);
        open = take_frames(receiver, &payload, &heard);
    }
    RK_ASSERT(heard.length <= length && memcmp(rk_buffer_text(&heard), bytes, heard.length) == 0);
    size_t awaited = RK_FRAME_HEADER_SIZE + (receiver->has_frame ? receiver->frame.length : 0);
    RK_ASSERT(!open || length - heard.length < awaited);
    free(payload);
    rk_buffer_free(&heard);
    rk_receiver_destroy(receiver);
    close(ends[0]);
    close(ends[1]);
}

/* Each pair of bytes flips bits of a good hello, or of the key and ends that it is checked against.
 * It is accepted only if none was flipped. */
void fuzz_hello(const uint8_t *bytes, size_t length) {
    struct {
        rk_hello hello;
        rk_link_ends ends;
        uint8_t key[RK_LINK_KEY_SIZE];
    } link = {.ends = {EPOCH, 1, 2, 11, 22}, .key = {7}};
    link.hello = rk_hello_make(link.key, &link.ends, true);
    uint8_t flips[sizeof link] = {0};
    for (size_t i = 0; i + 1 < length; i += 2) {
        flips[bytes[i] % sizeof flips] = bytes[i + 1];
    }
    uint8_t flipped = 0;
    for (size_t i = 0; i < sizeof link; i++) {
        ((uint8_t *)&link)[i] ^= flips[i];
        flipped |= flips[i];
    }
    RK_ASSERT(rk_hello_check(&link.hello, link.key, &link.ends) == !flipped);
    RK_ASSERT(flipped || rk_hello_sender(&link.hello) == link.ends.from);
}

void seed_control(void) {
    rk_identity identity = {1, "uid", "pod", "node", "::1", 7470, 7471};
    rk_heartbeat heartbeat = {.identity = identity,
                              .notice = {"sigterm", NOW + 1},
                              .status = {.environment = "a=1\n", .reason = "why"}};
    heartbeat.status.report.active = rk_slot_set_first(9);
    rk_buffer seed = {0};
    rk_heartbeat_encode(&heartbeat, NOW, &seed);
    add_seed(&seed);

    rk_roster roster = {.leader = identity};
    rk_roster_resize(&roster, 1);
    roster.slots[0].member = identity;
    rk_plan plan = {.epoch = EPOCH};
    rk_plan_add(&plan, (rk_transfer){RK_TRANSFER_LOCAL, 0, 1, 1, 2});
    rk_update_encode(&(rk_leader_update){.roster = &roster, .plan = &plan}, NOW, &seed);
    add_seed(&seed);
    rk_roster_delta delta = {true, rk_roster_hash_seats(&roster), &(rk_seat_change){.seat = 0}, 1};
    rk_update_encode(&(rk_leader_update){.roster = &roster, .delta = delta}, NOW, &seed);
    add_seed(&seed);
    rk_roster_free(&roster);
    rk_plan_free(&plan);
}

/* Empty if the message is refused. A delta becomes the whole roster. */
static rk_buffer recoded(const uint8_t *bytes, size_t length) {
    rk_slot seats[2] = {{.member.incarnation = 3}};
    const rk_roster held = {.slot_count = 1, .slots = seats};
    rk_buffer again = {0};
    rk_heartbeat heartbeat;
    rk_leader_update update = {0};
    rk_roster roster = {0};
    rk_plan plan = {0};
    if (rk_heartbeat_decode(&heartbeat, NOW, bytes, length)) {
        RK_ASSERT(heartbeat.index >= RK_NO_SLOT && heartbeat.status.broken_seat < RK_MAX_SEATS);
        rk_heartbeat_encode(&heartbeat, NOW, &again);
    } else if (rk_update_decode(&update, &held, &roster, &plan, NOW, bytes, length)) {
        RK_ASSERT(roster.slot_count <= RK_MAX_WORKERS && roster.phase < RK_PHASES);
        RK_ASSERT(!update.roster || !update.delta.known ||
                  rk_roster_hash_seats(&roster) == update.delta.hash);
        rk_leader_update whole = update;
        whole.delta.known = false;
        rk_update_encode(&whole, NOW, &again);
    }
    RK_ASSERT(again.length <= length || update.delta.known);
    rk_roster_free(&roster);
    rk_plan_free(&plan);
    return again;
}

/* What is accepted can be passed on, and does not change on the way. */
void fuzz_control(const uint8_t *bytes, size_t length) {
    rk_buffer once = recoded(bytes, length);
    rk_buffer twice = recoded(once.data, once.length);
    assert_same(&once, &twice);
}
