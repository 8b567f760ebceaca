/* Calls on device buffers. Each is an ordinary call in the queue, whose input and result pass
 * through one span of the arena. A file uses only those below it:
 *
 *   submit.c           gives the call its span, and holds it back until its input is ready
 *   gpu.c              starts and stops all this
 *   progress_thread.c  publishes the call then, and later takes the result to the device
 *   nccl_commands.c    in between, does what the sidecar commands: NCCL's part
 *   resident.c         launches calls whose results stay on the device, and need no span
 *   host_memory.c      pins the spans, and releases those that are no longer used
 *   sum_order.c        tests each new communicator with a fixed pattern
 *   group_records.c    what is kept for a group from one communicator to the next
 *   watchdog.c         a thread for each communicator, which aborts it
 *   wait.c             how the progress thread waits
 *
 * A staged call's input is copied to the span before it is published. With NCCL it stays on the
 * device; see shm/nccl_control.h. */
#pragma once

#include "client/arguments.h"
#include "client/live/state.h"

typedef struct rk_gpu rk_gpu;

/* For a job whose transport must be NCCL. Fails the job, in this worker's name, if it has none. */
REKNIT_MUST_USE reknit_status rk_gpu_require_nccl(reknit_world *world);

/* Sets world->gpu, for the GPU that holds this buffer. */
REKNIT_MUST_USE reknit_status rk_gpu_open(reknit_world *world, const void *buffer);

typedef reknit_status rk_publisher(reknit_world *world, const rk_call *call, reknit_ticket *ticket);

/* Passes the call's stand-in on the host to `publish`. */
REKNIT_MUST_USE reknit_status rk_gpu_publish(reknit_world *world, const rk_call *call,
                                             rk_publisher *publish, reknit_ticket *ticket);

/* These two are called without the lock, and accept NULL. They return false if NCCL did not end in
 * time. Its threads then still use the world, which must not be freed. */

/* Aborts the communicators and waits for that, as NCCL may crash a process that exits meanwhile. */
bool rk_gpu_stop(rk_gpu *gpu);

/* Stops it, and frees it. */
bool rk_gpu_close(rk_gpu *gpu);

/* Call as a segment ends, with no call in flight. It unpins, and gives back to the sidecar, the
 * memory that the last few segments have not used. */
REKNIT_MUST_USE reknit_status rk_gpu_trim_host_memory(reknit_world *world);

/* For a thread of the library's own, whose waits would otherwise spoil a capture of the user's. */
REKNIT_MUST_USE reknit_status rk_gpu_allow_captures(reknit_world *world);

/* Copies between a span of the input file and a buffer on the device, after the stream's earlier
 * work. It waits for that, which always ends, as no stream of the user's waits on another rank. */
REKNIT_MUST_USE reknit_status rk_gpu_copy(reknit_world *world, bool to_device, rk_span host,
                                          const void *buffer, void *stream);

typedef struct {
    rk_span host; /* in the input file */
    const void *buffer;
    void *stream;
} rk_gpu_piece;

/* Queues copies to the host of what the pieces hold after their streams' earlier work. Later work
 * on those streams may change them. It overwrites the buffers of `room`. */
REKNIT_MUST_USE reknit_status rk_gpu_copy_previous(reknit_world *world, const rk_gpu_piece *pieces,
                                                   size_t count, const rk_resident_buffers *room);

/* Call before the host reads or reuses those spans. */
REKNIT_MUST_USE reknit_status rk_gpu_await_previous(reknit_world *world);
