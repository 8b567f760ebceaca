/* Calls on device buffers. Each is an ordinary call in the queue, whose input and result pass
 * through one pinned span of the arena:
 *
 *   intake.c   gives it the span, and holds it back until its input is ready
 *   pump.c     a thread that publishes it then, and later takes the result to the device
 *   orders.c   in between, does what the sidecar orders: NCCL's part
 *   watchdog.c a thread for each communicator, which aborts it
 *
 * A staged call's input is copied to the span before it is published. A steered one's stays on the
 * device; see shm/nccl_control.h. */
#pragma once

#include "client/arguments.h"

typedef struct rk_gpu rk_gpu;

/* For a job whose transport must be NCCL. Fails the job, in this worker's name, if it has none. */
REKNIT_MUST_USE reknit_status rk_gpu_require_nccl(reknit_world *world);

typedef reknit_status rk_publisher(reknit_world *world, const rk_call *call, reknit_ticket *ticket);

/* Passes the call's stand-in on the host to `publish`. */
REKNIT_MUST_USE reknit_status rk_gpu_publish(reknit_world *world, const rk_call *call,
                                             rk_publisher *publish, reknit_ticket *ticket);

/* Without the lock. Accepts NULL. */
void rk_gpu_close(rk_gpu *gpu);
