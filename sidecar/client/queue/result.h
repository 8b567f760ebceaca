/* Copies a completed call's result from the journal to where its caller wants it. */
#pragma once

#include "client/group.h"
#include "shm/queue.h"

typedef struct {
    rk_signature signature;
    reknit_group *among; /* the options' group, or the world's `everyone` */
    void *recv;
    size_t length; /* of the result, unless it has rows */
    const void **view;
    void **gathered; /* for a result with rows */
    size_t *gathered_rows;
    reknit_group **split;
    reknit_state *state; /* a load's */
    bool on_device;      /* then the GPU's thread delivers it */
    uint8_t by_nccl;     /* an rk_nccl_mode */
} rk_destination;

REKNIT_MUST_USE reknit_status rk_result_deliver(reknit_world *world, const rk_reply *reply,
                                                const rk_destination *to, rk_error *error);
