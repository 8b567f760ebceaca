/* This process's one GPU: its context, Reknit's streams on it, and the memory that copies use. */
#pragma once

#include "client/gpu/nvidia.h"

/* A range of host memory that is pinned. While a call is in flight, pins are only added, at the
 * head of their list, so any thread may follow that. */
typedef struct rk_pin {
    uint8_t *start;
    uint8_t *end;
    struct rk_pin *older;
    uint8_t *used_end; /* since rk_device_forget_uses; with the world's lock */
} rk_pin;

typedef struct {
    uint8_t *bytes;
    const rk_pin *pins; /* that cover them, or NULL if they are not pinned */
} rk_pinned;

enum {
    RK_HOST_SCRATCH_BYTES = 1 << 20
};

typedef struct {
    rk_cuda cuda;
    int ordinal;
    CUdevice handle;
    CUcontext context;
    CUstream inbound;  /* copies inputs to the host, behind the user's work */
    CUstream work;     /* NCCL and results. No stream of the user's ever waits for it */
    CUstream previous; /* takes the previous weights to the host */
    CUevent previous_gathered;
    CUevent previous_on_host;
    rk_pin *pins;
    CUdeviceptr scratch; /* NCCL's output */
    size_t scratch_size;
    void *host_scratch; /* pinned; the progress thread's */
} rk_device;

/* Needs no context, and so lets pinned host memory pass. */
REKNIT_MUST_USE reknit_status rk_device_locate(const rk_cuda *cuda, const void *buffer,
                                               int *ordinal, rk_error *error);

/* In the context, as the driver may answer this question only there. */
REKNIT_MUST_USE reknit_status rk_device_refuse_host_memory(const rk_device *device,
                                                           const void *buffer, rk_error *error);

/* `cuda` and `ordinal` are set by the caller. Close it even if this fails. */
REKNIT_MUST_USE reknit_status rk_device_open(rk_device *device, rk_error *error);

/* Needs idle streams. */
REKNIT_MUST_USE reknit_status rk_device_close(rk_device *device, rk_error *error);

/* The rest need the context to be current, as it is between these two. */
REKNIT_MUST_USE reknit_status rk_device_enter(const rk_device *device, rk_error *error);
REKNIT_MUST_USE reknit_status rk_device_leave(const rk_device *device, reknit_status status,
                                              rk_error *error);

/* For a thread of Reknit's own, whose calls then cannot spoil another thread's capture of a graph.
 */
REKNIT_MUST_USE reknit_status rk_device_allow_captures(const rk_device *device, rk_error *error);

/* INVALID if the stream is being captured into a graph. */
REKNIT_MUST_USE reknit_status rk_device_refuse_capture(const rk_device *device, CUstream stream,
                                                       rk_error *error);

/* Pins whatever of these whole pages is not pinned yet, and counts them as used. */
REKNIT_MUST_USE reknit_status rk_device_pin(rk_device *device, uint8_t *start, uint8_t *end,
                                            rk_error *error);

/* The second undoes each pin that has an unused part, which may wait for the whole GPU, so no
 * call may be in flight. The third counts all as unused. */
size_t rk_device_unused_pinned_bytes(const rk_device *device);
REKNIT_MUST_USE reknit_status rk_device_unpin_unused(rk_device *device, rk_error *error);
void rk_device_forget_uses(rk_device *device);

/* These two free what it had, which waits for the whole GPU, so NCCL must be idle. */
REKNIT_MUST_USE reknit_status rk_device_reserve_scratch(rk_device *device, size_t size,
                                                        rk_error *error);
REKNIT_MUST_USE reknit_status rk_device_free_scratch(rk_device *device, rk_error *error);

/* The first does nothing if there is one already, and the second if there is none. */
REKNIT_MUST_USE reknit_status rk_device_make_event(const rk_device *device, CUevent *event,
                                                   rk_error *error);
REKNIT_MUST_USE reknit_status rk_device_free_event(const rk_device *device, CUevent event,
                                                   rk_error *error);

typedef enum {
    RK_TO_HOST,
    RK_TO_DEVICE
} rk_direction;

/* Only queues the copy. */
REKNIT_MUST_USE reknit_status rk_device_copy(const rk_device *device, rk_direction direction,
                                             rk_pinned host, CUdeviceptr buffer, size_t length,
                                             CUstream stream, rk_error *error);

/* Turns what cuStreamQuery or cuEventQuery gave into *done. */
REKNIT_MUST_USE reknit_status rk_device_progress(const rk_device *device, CUresult answer,
                                                 bool *done, rk_error *error);
