/* Waits for calls, and delivers their results. */
#pragma once

#include "client/world.h"

/* Copies the result of the oldest call in flight to where its caller wants it. */
REKNIT_MUST_USE reknit_status rk_world_deliver(reknit_world *world, const rk_reply *reply,
                                               const rk_destination *to, rk_error *error);

/* Delivers what the sidecar has completed, and then ends the world if the sidecar has. */
void rk_world_collect(reknit_world *world);

/* For when the sidecar's socket has closed: collects, and ends the world. */
void rk_world_hang_up(reknit_world *world);

/* Waits until `ticket` is complete. The lock is released meanwhile. */
REKNIT_MUST_USE reknit_status rk_world_await(reknit_world *world, reknit_ticket ticket,
                                             bool interruptible);

/* Sends a request by the sidecar's socket, and waits for its reply, which no signal interrupts. */
REKNIT_MUST_USE reknit_status rk_world_request(reknit_world *world, rk_packet *packet);
