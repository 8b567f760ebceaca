/* The trainer of test_c_api.py: what the Python package does not reach. It needs 3 workers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <reknit.h>

#define EXPECT(condition) expect(condition, __LINE__)
#define OK(call) EXPECT((call) == REKNIT_OK)
#define REFUSED(call, text) EXPECT((call) == REKNIT_INVALID && strstr(reknit_error(world), text))
#define OPTIONS(...) (&(reknit_options){.struct_size = sizeof(reknit_options), __VA_ARGS__})

enum {
    RANKS = 3,
    MANY_CALLS = 600
};

static reknit_world *world;
static int32_t rank;

static void expect(bool condition, int line) {
    if (!condition) {
        fprintf(stderr, "line %d failed; the last error: %s\n", line, reknit_error(world));
        exit(1);
    }
}

static void refuse_bad_init(void) {
    const reknit_pair twice[] = {{"a", "1"}, {"a", "2"}};
    reknit_init_options options = {sizeof options, twice, 2, false};
    REFUSED(reknit_init(&world, &options), "twice");
    REFUSED(reknit_barrier(world, NULL), "twice");
    EXPECT(reknit_rank(world) == -1);
    reknit_close(world);
    world = NULL;
    REFUSED(reknit_barrier(NULL, NULL), "NULL");
    reknit_close(NULL);
}

static void refuse_bad_arguments(void) {
    int32_t x = 0;
    const void *view;
    REFUSED(reknit_allreduce(NULL, &x, 1, REKNIT_INT32, REKNIT_SUM, world, NULL), "input is NULL");
    REFUSED(reknit_allreduce(&x, NULL, 1, REKNIT_INT32, REKNIT_SUM, world, NULL), "`recv` is NULL");
    REFUSED(reknit_allreduce(&x, &x, SIZE_MAX, REKNIT_INT32, REKNIT_SUM, world, NULL), "more than");
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): it must not wrap to a type
    REFUSED(reknit_allgather(&x, &x, 1, (reknit_type)256, world, NULL), "unknown");
    REFUSED(reknit_broadcast(&x, &x, 1, REKNIT_INT32, -1, world, NULL), "root -1");
    REFUSED(reknit_broadcast(&x, &x, 1, REKNIT_INT32, RANKS, world, NULL), "root 3");
    REFUSED(reknit_barrier(world, OPTIONS(.view = &view)), "no view");
    REFUSED(reknit_barrier(world, &(reknit_options){0}), "struct_size");
    REFUSED(reknit_finalize(world, OPTIONS(.name = "end")), "only collectives");
    REFUSED(reknit_load_checkpoint(NULL, world, NULL), "NULL");
    REFUSED(reknit_wait(1000, world), "no call has the ticket");
}

static void refuse_bad_addresses(void) {
    int32_t x[RANKS] = {0};
    void *got = NULL;
    size_t rows[RANKS] = {1, SIZE_MAX, 1};
    REFUSED(reknit_send(x, 1, REKNIT_INT32, -1, world, NULL), "peer -1");
    REFUSED(reknit_recv(NULL, 1, REKNIT_INT32, 0, world, NULL), "`recv` is NULL");
    REFUSED(reknit_scatter(NULL, x, 1, REKNIT_INT32, rank, world, NULL), "input is NULL");
    REFUSED(reknit_gatherv(x, NULL, rows, 1, 1, REKNIT_INT32, rank, world, NULL), "is NULL");
    REFUSED(reknit_reduce_scatterv(x, x, NULL, REKNIT_INT32, REKNIT_SUM, world, NULL), "is NULL");
    REFUSED(reknit_reduce_scatterv(x, x, rows, REKNIT_INT32, REKNIT_SUM, world, NULL), "more than");
    REFUSED(reknit_alltoallv(x, rows, &got, rows, 1, REKNIT_INT32, world, NULL), "too many");
    REFUSED(reknit_alltoallv(x, rows, &got, rows, 0, REKNIT_INT32, world, NULL), "at least 1");
    REFUSED(reknit_split(0, 0, NULL, world, NULL), "`group` is NULL");
    REFUSED(reknit_relay(-1, (rank + 1) % RANKS, world), "not a connected stream socket");

    reknit_group *alone = NULL;
    REFUSED(reknit_group_of((int[]){0, RANKS}, 2, NULL, &alone, world), "member 3");
    OK(reknit_group_of((int[]){rank}, 1, NULL, &alone, world));
    EXPECT(reknit_group_rank(alone) == 0 && reknit_group_size(NULL) == -1);
    REFUSED(reknit_send(x, 1, REKNIT_INT32, 1, world, OPTIONS(.group = alone)), "from 0 to 0");
    REFUSED(reknit_finalize(world, OPTIONS(.group = alone)), "only collectives take a group");
    REFUSED(reknit_barrier(world, OPTIONS(.group = (reknit_group *)world)), "not one of this");
    /* A program from before there were groups has other things where that field is now. */
    reknit_options released = {.struct_size = offsetof(reknit_options, stream), .on_device = true};
    int32_t on_host = 1;
    OK(reknit_allreduce(&on_host, &on_host, 1, REKNIT_INT32, REKNIT_MAX, world, &released));
    reknit_options older = {.struct_size = offsetof(reknit_options, group), .group = alone};
    OK(reknit_broadcast(x, x, 1, REKNIT_INT32, 2, world, &older));
}

static void accept_newer_options(void) {
    struct {
        reknit_options known;
        uint64_t added;
    } newer = {.known.struct_size = sizeof newer};
    OK(reknit_barrier(world, &newer.known));
    newer.added = 1;
    REFUSED(reknit_barrier(world, &newer.known), "newer than this library");
}

static void block(void) {
    int32_t got[RANKS];
    OK(reknit_allreduce(&rank, got, 1, REKNIT_INT32, REKNIT_MAX, world, OPTIONS(.name = "max")));
    EXPECT(got[0] == RANKS - 1);
    OK(reknit_allreduce(NULL, NULL, 0, REKNIT_INT32, REKNIT_SUM, world, NULL));
    OK(reknit_broadcast(rank == 1 ? &rank : NULL, got, 1, REKNIT_INT32, 1, world, NULL));
    EXPECT(got[0] == 1);

    const int32_t ranks[RANKS] = {0, 1, 2};
    const void *view = NULL;
    OK(reknit_allgather(&rank, got, 1, REKNIT_INT32, world, NULL));
    OK(reknit_allgather(&rank, NULL, 1, REKNIT_INT32, world, OPTIONS(.view = &view)));
    EXPECT(memcmp(got, ranks, sizeof ranks) == 0 && view && memcmp(view, ranks, sizeof ranks) == 0);

    void *text = NULL;
    size_t rows[RANKS];
    OK(reknit_allgatherv("abcd", &text, rows, (size_t)rank, 2, REKNIT_UINT8, world, NULL));
    EXPECT(rows[0] == 0 && rows[1] == 1 && rows[2] == 2 && memcmp(text, "ababcd", 6) == 0);
    free(text);
}

/* Each input is freed while its call is in flight, so its memory must not be handed out again. */
static void overlap(void) {
    static int32_t sums[MANY_CALLS];
    static reknit_ticket tickets[MANY_CALLS];
    for (int32_t i = 0; i < MANY_CALLS; i++) {
        void *input = NULL;
        OK(reknit_alloc(&input, sizeof i, world));
        memcpy(input, &i, sizeof i);
        OK(reknit_allreduce(input, &sums[i], 1, REKNIT_INT32, REKNIT_SUM, world,
                            OPTIONS(.ticket = &tickets[i])));
        reknit_free(input, world);
    }
    OK(reknit_checkpoint(&(reknit_state){.struct_size = sizeof(reknit_state), .step = 1}, world,
                         NULL));
    for (int32_t i = MANY_CALLS - 1; i >= 0; i--) {
        bool complete = false;
        OK(reknit_test(tickets[i], &complete, world));
        EXPECT(complete && sums[i] == RANKS * i);
        OK(reknit_wait(tickets[i], world));
    }
}

int main(void) {
    EXPECT(strcmp(reknit_version(), REKNIT_VERSION) == 0);
    EXPECT(reknit_exit_code(REKNIT_FINISHED) == 0 && reknit_exit_code(REKNIT_UNAVAILABLE) == 75);
    EXPECT(reknit_exit_code(REKNIT_RESTART) == 75 && reknit_exit_code(REKNIT_MISMATCH) == 70);
    refuse_bad_init();
    OK(reknit_init(&world, NULL));
    rank = reknit_rank(world);
    const char *exported = getenv("RANK");
    EXPECT(reknit_size(world) == RANKS && exported && strtol(exported, NULL, 10) == rank);
    refuse_bad_arguments();
    refuse_bad_addresses();
    accept_newer_options();
    block();
    reknit_state state = {.struct_size = sizeof state, .step = 9, .shared = "stale"};
    OK(reknit_load_checkpoint(&state, world, NULL));
    EXPECT(state.step == 0 && !state.shared && !state.local);
    overlap();
    OK(reknit_finalize(world, NULL));
    REFUSED(reknit_barrier(world, NULL), "follow finalize");
    reknit_close(world);
    puts("{\"event\": \"passed\"}");
    return 0;
}
