#include "members.h"

#include <poll.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

const uint8_t link_key[RK_LINK_KEY_SIZE] = {1, 2, 3};
rk_encryption encryption[MEMBERS];
rk_roster ring_roster;
rk_mesh *meshes[MEMBERS];

static int64_t wanted_ms; /* what the last service calls asked for, or -1 */

void members_start(const char *host_0, const char *host_1, int64_t timeout_ms) {
    const char *hosts[MEMBERS] = {host_0, host_1};
    rk_roster_resize(&ring_roster, MEMBERS);
    ring_roster.epoch = EPOCH;
    for (unsigned slot = 0; slot < MEMBERS; slot++) {
        rk_mesh_options options = {hosts[slot], 0, link_key, timeout_ms, encryption[slot]};
        ASSERT_OK(rk_mesh_open(&options, &meshes[slot], &error));
        rk_identity *member = &ring_roster.slots[slot].member;
        member->incarnation = 100 + slot;
        member->data_port = rk_mesh_port(meshes[slot]);
        rk_text_copy(member->host, sizeof member->host, hosts[slot]);
    }
    members_enter();
}

void members_stop(void) {
    for (int slot = 0; slot < MEMBERS; slot++) {
        rk_mesh_close(meshes[slot]);
        meshes[slot] = NULL;
    }
    rk_roster_free(&ring_roster);
}

void members_enter(void) {
    for (int slot = 0; slot < MEMBERS; slot++) {
        rk_mesh_enter(meshes[slot], &ring_roster, slot);
    }
}

void members_turn(int timeout_ms) {
    struct pollfd watched[MEMBERS];
    for (int slot = 0; slot < MEMBERS; slot++) {
        int fd = meshes[slot] ? rk_mesh_fd(meshes[slot]) : -1;
        watched[slot] = (struct pollfd){.fd = fd, .events = POLLIN};
    }
    poll(watched, MEMBERS, wanted_ms < 0 ? timeout_ms : (int)RK_MIN(wanted_ms, timeout_ms));
    wanted_ms = -1;
    for (int slot = 0; slot < MEMBERS; slot++) {
        int64_t wanted = meshes[slot] ? rk_mesh_service(meshes[slot]) : -1;
        if (wanted >= 0 && (wanted_ms < 0 || wanted < wanted_ms)) {
            wanted_ms = wanted;
        }
    }
}

typedef struct {
    uint32_t from;
    uint32_t to;
    rk_frame frame;
    uint8_t *payload;
    uint8_t *arrived;
    bool sent;
} transfer;

static bool has_arrived(transfer *self) {
    self->sent =
        self->sent || rk_mesh_send(meshes[self->from], self->to, &self->frame, self->payload);
    const rk_frame *frame = rk_mesh_peek(meshes[self->to], self->from);
    if (!frame) {
        return false;
    }
    cr_assert(frame->kind == self->frame.kind && frame->flags == self->frame.flags &&
              frame->position == self->frame.position && frame->length == self->frame.length &&
              rk_signature_equal(&frame->signature, &self->frame.signature));
    return rk_mesh_receive(meshes[self->to], self->from, self->arrived);
}

void members_transfer(uint32_t from, uint32_t to, size_t length) {
    transfer self = {
        .from = from,
        .to = to,
        .frame = {.kind = 3, .flags = 5, .position = UINT64_MAX - length, .length = length},
        .payload = pattern_of(length, from),
        .arrived = rk_allocate(length, 1),
    };
    self.frame.signature = (rk_signature){.kind = RK_CALL_BROADCAST, .root = 1, .count = length};
    rk_signature_set_name(&self.frame.signature, "weights");
    AWAIT(has_arrived(&self), members_turn(PATIENCE_MS));
    cr_assert(self.sent);
    cr_assert_eq(memcmp(self.payload, self.arrived, length), 0);
    free(self.payload);
    free(self.arrived);
}

bool members_whole(void) {
    return rk_mesh_broken(meshes[0], NULL) == RK_NO_SLOT &&
           rk_mesh_broken(meshes[1], NULL) == RK_NO_SLOT;
}
