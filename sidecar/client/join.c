/* Making a world, and taking it down. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "client/gpu/gpu.h"
#include "client/gpu/nccl_environment.h"
#include "client/gpu/nvidia.h"
#include "client/group.h"
#include "client/live/live.h"
#include "client/must_match.h"
#include "client/world.h"
#include "shm/mapping.h"

static reknit_status map_file(int fd, int protection, rk_mapping *mapping, rk_error *error) {
    struct stat file;
    if (fstat(fd, &file) != 0) {
        return RK_FAIL_ERRNO(error, "cannot measure the sidecar's shared memory");
    }
    size_t size = (size_t)file.st_size;
    uint8_t *bytes = rk_shared_file_map(fd, size, protection);
    if (!bytes) {
        return RK_FAIL_ERRNO(error, "cannot map %zu bytes of the sidecar's shared memory", size);
    }
    *mapping = (rk_mapping){bytes, size};
    return REKNIT_OK;
}

static void unmap(rk_mapping mapping) {
    if (mapping.bytes) {
        munmap(mapping.bytes, mapping.size);
    }
}

static reknit_status export_rank(uint32_t rank, rk_error *error) {
    char text[16];
    snprintf(text, sizeof text, "%u", rank);
    if (setenv("RANK", text, 1) != 0) {
        return RK_FAIL_ERRNO(error, "cannot set RANK");
    }
    return REKNIT_OK;
}

/* Only the sidecar knows whether it matters, so one that is no number is left for it to refuse. */
static uint32_t local_rank_asked_for(void) {
    const char *text = getenv("LOCAL_RANK");
    if (!text) {
        return 0;
    }
    char *end = NULL;
    unsigned long number = strtoul(text, &end, 10);
    return end == text || *end ? UINT32_MAX : (uint32_t)RK_MIN(number, UINT32_MAX);
}

static bool is_valid_join_reply(const rk_packet *reply) {
    return reply->fd_count == RK_MAX_FDS && reply->rank < reply->size &&
           reply->size <= RK_MAX_RANKS && reply->processes > 0 &&
           reply->size % reply->processes == 0 && reply->size / reply->processes <= RK_MAX_WORKERS;
}

/* Takes the descriptors that it keeps off the end of the reply. */
static reknit_status accept_join_reply(reknit_world *world, rk_packet *reply) {
    rk_error *error = &world->error;
    if (reply->status != REKNIT_OK) {
        return RK_FAIL(error, (reknit_status)reply->status, "%s", reply->text);
    }
    if (!is_valid_join_reply(reply)) {
        return RK_FAIL(error, REKNIT_SYSTEM, "the sidecar's answer to init is malformed");
    }
    RK_TRY(map_file(reply->fds[RK_FD_INPUT], PROT_READ | PROT_WRITE, &world->input, error));
    RK_TRY(map_file(reply->fds[RK_FD_JOURNAL], PROT_READ, &world->journal, error));
    if (world->input.size < RK_INPUT_START) {
        return RK_FAIL(error, REKNIT_SYSTEM, "the sidecar's shared memory has no room for a queue");
    }
    RK_TRY(export_rank(reply->rank, error));
    rk_input_arena_init(&world->arena, world->input.size, &world->connection, world->interruptible);
    world->calls.queue = (rk_queue *)world->input.bytes;
    world->calls.wake_sidecar = reply->fds[RK_FD_WAKE_SIDECAR];
    world->calls.wake_trainer = reply->fds[RK_FD_WAKE_TRAINER];
    world->live.socket = reply->fds[RK_FD_STATE];
    rk_connection_set_state_socket(world->live.socket);
    world->live.budget = world->calls.queue->budget;
    reply->fd_count = RK_FD_WAKE_SIDECAR;
    world->calls.replaying = (reply->value & RK_JOIN_REPLAYING) != 0;
    world->elastic = (reply->value & RK_JOIN_ELASTIC) != 0;
    world->traced = (reply->value & RK_JOIN_TRACED) != 0;
    world->has_checkpoint_dir = (reply->value & RK_JOIN_HAS_CHECKPOINT_DIR) != 0;
    world->uses_nccl = (reply->value & RK_JOIN_USES_NCCL) != 0;
    rk_contributor_log_init(&world->contributor_log, reply->size / reply->processes);
    world->everyone = (reknit_group){.rank = reply->rank, .size = reply->size};
    world->processes = (int)reply->processes;
    world->rank = (int)reply->rank;
    world->size = (int)reply->size;
    world->stage = RK_STAGE_SET_UP;
    world->all_have_nccl =
        (world->all_have_nccl && world->uses_nccl) || reply->value & RK_JOIN_NEEDS_NCCL;
    RK_TRY(world->uses_nccl ? rk_nccl_set_defaults(error) : REKNIT_OK);
    return reply->value & RK_JOIN_NEEDS_NCCL ? rk_gpu_require_nccl(world) : REKNIT_OK;
}

static reknit_status join(reknit_world *world) {
    rk_connection *connection = &world->connection;
    int64_t deadline = rk_wait_deadline(world->interruptible);
    if (connection->fd < 0) {
        RK_TRY(rk_connection_open(connection, deadline, &world->error));
        RK_TRY(rk_channel_send(connection->fd, &world->join_request, &world->error));
    }
    rk_packet reply;
    reknit_status status = rk_connection_receive(connection, deadline, &reply, &world->error);
    if (status == REKNIT_UNAVAILABLE) {
        return RK_FAIL(&world->error, status, RK_SIDECAR_GONE);
    }
    RK_TRY(status);
    status = accept_join_reply(world, &reply);
    while (reply.fd_count > 0) {
        close(reply.fds[--reply.fd_count]);
    }
    return status;
}

/* Any failure of init is final. */
static reknit_status end_on_failure(reknit_world *world, reknit_status status) {
    if (status != REKNIT_OK && status != REKNIT_INTERRUPTED) {
        rk_world_end(world, status, world->error.text);
        rk_connection_close(&world->connection);
    }
    return status;
}

static reknit_status take_options(reknit_world *world, const reknit_init_options *options) {
    static const reknit_init_options defaults = {.struct_size = sizeof defaults};
    options = options ? options : &defaults;
    RK_TRY(rk_check_struct(&options->struct_size, sizeof *options, "reknit_init_options",
                           &world->error));
    world->interruptible = options->interruptible;
    world->join_request.kind = RK_PACKET_JOIN;
    world->join_request.size = (uint32_t)getpid();
    world->join_request.rank = local_rank_asked_for();
    world->all_have_nccl = rk_nccl_is_loaded(); /* its version is then among what must match */
    return rk_must_match_write(options->must_match, options->must_match_count,
                               world->join_request.text, &world->error);
}

reknit_status reknit_init(reknit_world **world, const reknit_init_options *options) {
    if (!world) {
        return REKNIT_INVALID;
    }
    reknit_world *made = rk_allocate(1, sizeof *made);
    pthread_mutex_init(&made->lock, NULL);
    made->rank = -1;
    made->size = -1;
    made->live.socket = -1;
    rk_connection_init(&made->connection);
    rk_queue_client_init(&made->calls);
    *world = made;
    RK_TRY(end_on_failure(made, take_options(made, options)));
    return reknit_init_resume(made);
}

reknit_status reknit_init_resume(reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    reknit_status status = rk_world_check_alive(world);
    if (status == REKNIT_OK && world->stage == RK_STAGE_JOINING) {
        status = end_on_failure(world, join(world));
    }
    return rk_world_leave(world, status);
}

void reknit_abort(reknit_world *world) {
    if (rk_world_enter(world) == REKNIT_OK) {
        rk_world_end(world, REKNIT_INVALID, "this process has left the world");
        rk_connection_shut(&world->connection);
        rk_gpu *gpu = world->gpu;
        pthread_mutex_unlock(&world->lock);
        rk_gpu_stop(gpu);
    }
}

void reknit_close(reknit_world *world) {
    if (!world) {
        return;
    }
    /* In a child, the rest may be halfway through a change by a thread that was not forked. */
    if (rk_connection_is_inherited(&world->connection)) {
        return;
    }
    rk_live_close(world);
    if (!rk_gpu_close(world->gpu)) {
        rk_connection_shut(&world->connection);
        return;
    }
    rk_connection_close(&world->connection);
    rk_queue_client_free(&world->calls);
    rk_input_arena_free(&world->arena);
    rk_contributor_log_free(&world->contributor_log);
    rk_groups_free(world);
    unmap(world->input);
    unmap(world->journal);
    pthread_mutex_destroy(&world->lock);
    free(world->set_up_keys);
    free(world);
}
