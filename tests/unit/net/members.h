/* Two members of one epoch, each with a mesh, driven as a sidecar drives its own. */
#pragma once

#include "net/data/mesh.h"
#include "support.h"

enum {
    MEMBERS = 2,
    EPOCH = 7
};

extern const uint8_t link_key[RK_LINK_KEY_SIZE];
extern rk_encryption encryption[MEMBERS]; /* read by members_start */
extern rk_roster ring_roster;
extern rk_mesh *meshes[MEMBERS];

/* Slot 0 listens on `host_0` and slot 1 on `host_1`. */
void members_start(const char *host_0, const char *host_1, int64_t timeout_ms);
void members_stop(void);
void members_enter(void);

/* Sleeps until a mesh asks for service, or for at most `timeout_ms`, and services both. */
void members_turn(int timeout_ms);

/* Sends one frame and checks what arrives. It sleeps as long as the meshes let it, so a lost
 * wake-up fails the test. */
void members_transfer(uint32_t from, uint32_t to, size_t length);

bool members_whole(void);
