/* The C trainer of test_elastic_api.py. It needs 3 workers, and rank 0 kills its own for good. */
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <reknit.h>

#define OK(call) expect_ok(call, __LINE__)
#define HOLDS(array, ...)                                                                          \
    assert(memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)

static reknit_world *world;
static int rank;

static void expect_ok(reknit_status status, int line) {
    if (status != REKNIT_OK) {
        fprintf(stderr, "line %d: %s\n", line, reknit_error(world));
        exit(1);
    }
}

static void gather(void) {
    int blocks[3] = {-1, -1, -1};
    OK(reknit_allgather(&rank, blocks, 1, REKNIT_INT32, world, NULL));
    HOLDS(blocks, 0, 1, 2);

    const void *view = NULL;
    reknit_options options = {.struct_size = sizeof options, .view = &view};
    OK(reknit_allgather(&rank, NULL, 1, REKNIT_INT32, world, &options));
    HOLDS(view, 1, 2);

    void *gathered = NULL;
    size_t rows[3] = {9, 9, 9};
    int own[] = {rank, rank};
    OK(reknit_allgatherv(own, &gathered, rows, (size_t)rank, 1, REKNIT_INT32, world, NULL));
    assert(rows[0] == 0 && rows[1] == 1 && rows[2] == 2);
    HOLDS(gathered, 1, 2, 2);
    free(gathered);
}

static void broadcast(void) {
    int value = 10 * rank;
    OK(reknit_broadcast(NULL, &value, 1, REKNIT_INT32, 0, world, NULL));
    assert(value == 10);

    const void *view = NULL;
    reknit_options options = {.struct_size = sizeof options, .view = &view};
    OK(reknit_broadcast(&rank, NULL, 1, REKNIT_INT32, 0, world, &options));
    HOLDS(view, 1);
}

int main(void) {
    OK(reknit_init(&world, NULL));
    rank = reknit_rank(world);
    reknit_state state = {.struct_size = sizeof state};
    OK(reknit_load_checkpoint(&state, world, NULL));

    /* As a program passes it that was built before `site` was added. */
    reknit_options older = {offsetof(reknit_options, site), .name = "older", .site = "unread"};
    OK(reknit_barrier(world, &older));
    if (rank == 0) {
        kill(0, SIGKILL);
    }
    gather();
    broadcast();

    int ranks[3];
    assert(reknit_contributors(ranks, 0, world) == 2 && ranks[0] == 1 && ranks[1] == 2);
    assert(reknit_contributors(NULL, 1, world) == 3 && reknit_contributors(NULL, 99, world) == -1);
    assert(reknit_active(NULL, world) == 3 && !reknit_is_chief(world));
    state.step = 1;
    OK(reknit_checkpoint(&state, world, NULL));
    assert(reknit_active(ranks, world) == 2 && reknit_is_chief(world) == (rank == 1));

    OK(reknit_finalize(world, NULL));
    reknit_close(world);
    puts("{\"event\": \"passed\"}");
    return 0;
}
