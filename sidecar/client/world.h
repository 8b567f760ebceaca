/* The state behind a reknit_world. The rk_ functions of client/ need its lock to be held. */
#pragma once

#include <pthread.h>

#include "client/live/state.h"
#include "client/queue/contributors.h"
#include "client/queue/input_arena.h"
#include "client/queue/queue_client.h"
#include "client/queue/result.h"

typedef enum {
    RK_STAGE_JOINING,
    RK_STAGE_SET_UP,
    RK_STAGE_TRAINING, /* load_checkpoint has started */
    RK_STAGE_FINALIZED,
} rk_stage;

struct reknit_world {
    pthread_mutex_t lock;
    rk_error error;

    rk_stage stage;
    reknit_status ended; /* once it is not OK, the answer to every call */
    rk_error end_reason;

    rk_packet join_request;
    int rank;
    int size;
    int processes;
    rk_inherited inherited;
    bool interruptible;
    bool elastic;
    bool traced;
    bool has_checkpoint_dir;
    bool uses_nccl;
    bool all_have_nccl;     /* any that lacked it would have been refused at init */
    uint64_t shared_digest; /* for the next checkpoint, or 0 */

    uint64_t *set_up_keys;
    size_t set_up_key_count;
    size_t set_up_key_capacity;

    rk_connection connection;
    rk_mapping input;
    rk_mapping journal;
    rk_input_arena arena;
    rk_queue_client calls;
    rk_contributor_log contributor_log;
    rk_live live;
    /* A large call whose first chunks have started. */
    struct {
        const void *recv;
        uint64_t count;
        uint64_t started_bytes;
    } chunked;
    struct rk_gpu *gpu;    /* from the first call on the device */
    reknit_group everyone; /* heads the list of groups */
};

/* Takes the lock, unless the handle is NULL or belongs to a parent process. */
REKNIT_MUST_USE reknit_status rk_world_enter(reknit_world *world);

/* Releases the lock, and returns `status`. */
REKNIT_MUST_USE reknit_status rk_world_leave(reknit_world *world, reknit_status status);

/* The first end is the one that counts. */
void rk_world_end(reknit_world *world, reknit_status status, const char *reason);

/* Fails with the reason if the world has ended. */
REKNIT_MUST_USE reknit_status rk_world_check_alive(reknit_world *world);

/* Fails unless the world is joined, not finalized and alive. */
REKNIT_MUST_USE reknit_status rk_world_check_open(reknit_world *world);

/* Refuses `what` in an elastic job. */
REKNIT_MUST_USE reknit_status rk_world_check_fixed(reknit_world *world, const char *what);

/* Checks a caller's struct, whose first field is its size, against the `known` size. */
REKNIT_MUST_USE reknit_status rk_check_struct(const size_t *given, size_t known, const char *name,
                                              rk_error *error);

static inline bool rk_destination_is_worlds(const rk_destination *to) {
    return !to->among->id && !rk_call_is_paired(to->signature.kind);
}

/* Of those in flight. */
static inline const rk_destination *rk_world_oldest_call(const reknit_world *world) {
    return &world->calls.destinations[world->calls.completed % RK_QUEUE_SLOTS];
}
