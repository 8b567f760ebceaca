/* LightGBM's external collective functions. It calls two for each split, which through Python
 * would cost more than the calls themselves. */
#include "client/lightgbm.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/copy.h"
#include "base/memory.h"
#include "client/world.h"

enum {
    RING_BYTES = 10 * 1024 * 1024 /* from here on, LightGBM's sockets may sum around a ring */
};

/* LightGBM passes its functions no context. */
static struct {
    reknit_lightgbm *hooks;
    reknit_world *world;
    int rank;
    int size;
    reknit_group *all;
    size_t *sent; /* these three are by rank */
    size_t *received;
    char **blocks;
    void *room; /* in shared memory, from where nothing needs to be copied in */
    size_t room_size;
    rk_buffer log;
    bool after_scatter;
} network;

static void detach(void) {
    reknit_free(network.room, network.world);
    free(network.sent);
    free(network.received);
    free((void *)network.blocks);
    rk_buffer_free(&network.log);
    memset(&network, 0, sizeof network);
}

static reknit_status check_hooks(const reknit_lightgbm *hooks, reknit_world *world) {
    RK_TRY(rk_check_struct(&hooks->struct_size, sizeof *hooks, "reknit_lightgbm", &world->error));
    RK_TRY(rk_world_check_open(world));
    if (!hooks->on_status || network.hooks) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "%s",
                       network.hooks ? "LightGBM is attached already" : "`on_status` is NULL");
    }
    return REKNIT_OK;
}

static reknit_status group_all(reknit_world *world, int size, reknit_group **all) {
    int *ranks = rk_allocate((size_t)size, sizeof *ranks);
    for (int rank = 0; rank < size; rank++) {
        ranks[rank] = rank;
    }
    reknit_status status = reknit_group_of(ranks, (size_t)size, "reknit.lightgbm", all, world);
    free(ranks);
    return status;
}

reknit_status reknit_lightgbm_attach(reknit_lightgbm *hooks, reknit_world *world) {
    if (!hooks) {
        detach();
        return REKNIT_OK;
    }
    RK_TRY(rk_world_enter(world));
    RK_TRY(rk_world_leave(world, check_hooks(hooks, world)));
    int size = reknit_size(world);
    RK_TRY(group_all(world, size, &network.all));
    network.hooks = hooks;
    network.world = world;
    network.rank = reknit_rank(world);
    network.size = size;
    network.sent = rk_allocate((size_t)size, sizeof *network.sent);
    network.received = rk_allocate((size_t)size, sizeof *network.received);
    network.blocks = (char **)rk_allocate((size_t)size, sizeof *network.blocks);
    return REKNIT_OK;
}

/* False if the function that returned `status` is to be called again. */
static bool succeeded(reknit_status status) {
    if (status != REKNIT_OK) {
        network.hooks->on_status(status);
        RK_ASSERT(status == REKNIT_INTERRUPTED);
    }
    return status == REKNIT_OK;
}

static void expect(size_t received, int32_t expected) {
    reknit_world *world = network.world;
    if (received != (size_t)expected && succeeded(rk_world_enter(world))) {
        rk_error_set(&world->error,
                     "the ranks are out of step: LightGBM expected %" PRId32 " bytes, not %zu",
                     expected, received);
        succeeded(rk_world_leave(world, REKNIT_MISMATCH));
    }
}

static reknit_options waited_for(reknit_ticket *ticket) {
    return (reknit_options){.struct_size = sizeof(reknit_options),
                            .ticket = ticket,
                            .site = network.hooks->site,
                            .waits = true};
}

static void await(reknit_ticket ticket) {
    while (!succeeded(reknit_wait(ticket, network.world))) {
    }
    network.hooks->calls++;
}

static void record(const void *result, int32_t size, bool after_scatter, bool in_place) {
    reknit_lightgbm *hooks = network.hooks;
    if (hooks->log_size == 0) {
        rk_buffer_clear(&network.log);
    }
    rk_put_u32(&network.log, (uint32_t)size);
    rk_put_u8(&network.log, after_scatter);
    rk_put_u8(&network.log, in_place);
    rk_put_bytes(&network.log, result, (size_t)size);
    hooks->log = network.log.data;
    hooks->log_size = network.log.length;
}

void reknit_lightgbm_allgather(char *send, int32_t length, const int32_t *starts,
                               const int32_t *lengths, int ranks, char *recv, int32_t size) {
    (void)starts;
    (void)lengths;
    RK_ASSERT(network.hooks && ranks == network.size);
    bool after_scatter = network.after_scatter;
    network.after_scatter = false;
    if (network.hooks->answer) {
        network.hooks->answer(send, length, recv, size, after_scatter);
        return;
    }
    void *result = NULL;
    reknit_ticket ticket = 0;
    reknit_options options = waited_for(&ticket);
    while (!succeeded(reknit_allgatherv(send, &result, network.received, (size_t)length, 1,
                                        REKNIT_UINT8, network.world, &options))) {
    }
    await(ticket);
    size_t total = 0;
    for (int rank = 0; rank < ranks; rank++) {
        total += network.received[rank];
    }
    expect(total, size);
    record(result, size, after_scatter, send == recv);
    memcpy(recv, result, total);
    free(result);
}

/* The blocks follow one another. This rank's stays behind, out of the journal. */
static void pack(const char *send, size_t size, size_t own_start, size_t own_length) {
    if (size > network.room_size) {
        reknit_free(network.room, network.world);
        while (!succeeded(reknit_alloc(&network.room, size, network.world))) {
        }
        network.room_size = size;
    }
    size_t after = own_start + own_length;
    if (size > 0) {
        rk_copy(network.room, send, own_start);
        rk_copy((char *)network.room + own_start, send + after, size - after);
    }
}

/* A group's call needs no barrier. Set-up keeps the world's, which saved checkpoints record. */
static reknit_group *scatter_group(void) {
    reknit_world *world = network.world;
    succeeded(rk_world_enter(world));
    bool setting_up = world->stage == RK_STAGE_SET_UP;
    succeeded(rk_world_leave(world, REKNIT_OK));
    return setting_up ? NULL : network.all;
}

/* Returns the other ranks' blocks for this one, to release with free(). */
static char *exchange(const int32_t *lengths) {
    for (int rank = 0; rank < network.size; rank++) {
        network.sent[rank] = rank == network.rank ? 0 : (size_t)lengths[rank];
    }
    void *others = NULL;
    reknit_ticket ticket = 0;
    reknit_options options = waited_for(&ticket);
    options.group = scatter_group();
    while (!succeeded(reknit_alltoallv(network.room, network.sent, &others, network.received, 1,
                                       REKNIT_UINT8, network.world, &options))) {
    }
    await(ticket);
    for (int rank = 0; rank < network.size; rank++) {
        expect(network.received[rank], rank == network.rank ? 0 : lengths[network.rank]);
    }
    return others;
}

/* In the order of LightGBM's sockets, which gives their bits. Returns the block with the sum. */
static const char *sum(reknit_lightgbm_reducer add, int type_size, int32_t length, int32_t size) {
    char **blocks = network.blocks;
    int ranks = network.size;
    int half = 1;
    while (2 * half <= ranks) {
        half *= 2;
    }
    if (half != ranks && size >= RING_BYTES) {
        for (int from = network.rank + 1; from < network.rank + ranks; from++) {
            add(blocks[from % ranks], blocks[(from + 1) % ranks], type_size, length);
        }
        return blocks[network.rank];
    }
    int single = 2 * half - ranks; /* the ranks after these pair up, to leave a power of two */
    for (int left = single, place = single; left < ranks; left += 2, place++) {
        add(blocks[left + 1], blocks[left], type_size, length);
        blocks[place] = blocks[left];
    }
    for (half /= 2; half > 0; half /= 2) {
        for (int place = 0; place < half; place++) {
            add(blocks[place + half], blocks[place], type_size, length);
        }
    }
    return blocks[0];
}

void reknit_lightgbm_reduce_scatter(char *send, int32_t size, int type_size, const int32_t *starts,
                                    const int32_t *lengths, int ranks, char *recv, int32_t capacity,
                                    const reknit_lightgbm_reducer *reducer) {
    (void)capacity;
    RK_ASSERT(network.hooks && ranks == network.size);
    int own = network.rank;
    size_t length = (size_t)lengths[own];
    network.after_scatter = true;
    if (network.hooks->answer) {
        memset(recv, 0, length);
        return;
    }
    pack(send, (size_t)size, (size_t)starts[own], length);
    char *others = exchange(lengths);
    for (int rank = 0; rank < ranks; rank++) {
        size_t place = (size_t)(rank - (rank > own));
        network.blocks[rank] = rank == own ? send + starts[own] : others + place * length;
    }
    memmove(recv, sum(*reducer, type_size, lengths[own], size), length);
    free(others);
}
