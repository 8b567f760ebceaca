/* Carrying a completed call's result from the journal to where its caller wants it. */
#pragma once

#include "shm/queue.h"

typedef struct {
    rk_signature signature;
    void *recv;
    const void **view;
    void **gathered; /* an uneven allgather's */
    size_t *gathered_rows;
    reknit_state *state; /* a load's */
} rk_destination;

REKNIT_MUST_USE reknit_status rk_result_deliver(const reknit_world *world, const rk_reply *reply,
                                                const rk_destination *to, rk_error *error);
