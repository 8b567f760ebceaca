/* Which of the input file is pinned: only what copies to or from the device have lately used. */
#pragma once

#include "client/gpu/state.h"

/* With the lock and the context. *pinned is good until the next segment's end. */
REKNIT_MUST_USE reknit_status rk_gpu_pin(reknit_world *world, rk_span span, rk_pinned *pinned);

/* Copies on the `work` stream, through the host scratch if `host` has no pins, and waits. */
REKNIT_MUST_USE reknit_status rk_gpu_copy_and_drain(rk_gpu *gpu, rk_direction direction,
                                                    rk_pinned host, CUdeviceptr buffer,
                                                    size_t length, rk_error *error);
