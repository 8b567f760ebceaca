/* The thread that moves calls on the device along, so that the user's threads need not. */
#pragma once

#include "client/gpu/state.h"

/* It ends when the world does, or once `stopping` is set and `wanted` is signalled. */
REKNIT_MUST_USE reknit_status rk_progress_thread_start(rk_gpu *gpu, rk_error *error);
