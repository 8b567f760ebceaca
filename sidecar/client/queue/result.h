/* Copies a completed call's result from the journal to where its caller wants it. */
#pragma once

#include "client/queue/destination.h"

typedef struct {
    rk_mapping journal;
    size_t ranks;
    size_t processes; /* in each slot */
} rk_result_source;

/* The first `copied` bytes are in place already. */
REKNIT_MUST_USE reknit_status rk_result_deliver(const rk_result_source *source,
                                                const rk_reply *reply, const rk_destination *to,
                                                size_t copied, rk_error *error);
