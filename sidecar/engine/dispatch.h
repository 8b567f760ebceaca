/* Takes each trainer's next call to where it runs (world/, messages/ or nccl/), or to the journal
 * if that has its result. */
#pragma once

#include "disk/checkpoint_writer.h"
#include "engine/reply.h"

typedef struct {
    rk_local_ranks *ranks;
    rk_world_call *call;
    rk_checkpoint_writer *checkpoint_writer;
    rk_checkpoint_reader *checkpoint_reader;
    rk_call_timing timing;
} rk_dispatcher;

/* Answers or starts the trainers' next calls. Returns whether it did anything. */
bool rk_dispatch(rk_dispatcher *dispatcher);
