/* A deterministic trainer that makes every call, in the world and in groups. See controls.h.
 *
 *     mixed_trainer CONTROLS [steps=N] [first=N] [every=N] [large=WORDS] [endless=1]
 *
 * Any rank can work out any other's input, so each result is checked as it comes. The inputs follow
 * from all earlier results, so a message from the wrong time cannot pass. With `endless` it goes on
 * until a worker is told to "stop", and its hash is that of a plain run of as many steps. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "controls.h"

#define OPTIONS(...) (&(reknit_options){.struct_size = sizeof(reknit_options), __VA_ARGS__})
#define IN(team) OPTIONS(.group = (team)->group)
#define EXPECT(condition) expect(condition, __LINE__)
#define WORD REKNIT_UINT32

enum {
    MOST_RANKS = 16,
    COLUMNS = 3,
    ALL = -1 /* for a sender, the sum over all; for a receiver, that all get the same */
};

typedef struct {
    reknit_group *group; /* NULL for the world */
    int rank;
    int size;
    uint64_t salt; /* of its current call */
} team;

static size_t steps = 8;
static size_t first = 3; /* the step of the first checkpoint, and the steps between them */
static size_t every = 3;
static size_t large = 30001;
static size_t endless;

static uint64_t shared; /* the same on all ranks */
static uint64_t local;  /* a hash of all that this rank has received */

static team everyone;
static team half;      /* split by parity, in falling order */
static team quarter;   /* split from the half; some ranks have none */
static int relay = -1; /* to the rank that differs in the lowest bit */
static uint32_t *input;
static uint32_t *output;

static void expect(bool condition, int line) {
    if (!condition) {
        mark("trainer_corrupt", "\"line\":%d,\"reached\":%zu", line, reached);
        abort();
    }
}

static team team_of(reknit_group *group) {
    return (team){group, reknit_group_rank(group), reknit_group_size(group), 0};
}

static uint32_t word(const team *among, int from, int to, size_t index) {
    uint32_t sum = 0;
    int last = from == ALL ? among->size - 1 : from;
    for (int sender = from == ALL ? 0 : from; sender <= last; sender++) {
        sum += (uint32_t)mix(among->salt + index, (uint64_t)(sender * 64 + to + 1) << 32);
    }
    return sum;
}

/* Both return the end of the block. */
static uint32_t *fill(uint32_t *block, size_t count, const team *among, int to) {
    for (size_t i = 0; i < count; i++) {
        block[i] = word(among, among->rank, to, i);
    }
    return block + count;
}

static const uint32_t *verify(const uint32_t *block, size_t count, const team *among, int from,
                              int to) {
    for (size_t i = 0; i < count; i++) {
        EXPECT(block[i] == word(among, from, to, i));
    }
    absorb(&local, block, count * sizeof *block);
    return block + count;
}

/* From 0 to `most`, and often at either end. */
static size_t uneven(const team *among, int from, int to, size_t most) {
    uint32_t chance = word(among, from, to, SIZE_MAX);
    return chance % 4 == 0 ? 0 : chance % 4 == 1 ? most : chance / 4 % (most + 1);
}

static int root_of(const team *among) {
    return (int)(among->salt % (uint64_t)among->size);
}

static void fill_for_each(const team *among, size_t count) {
    for (int to = 0; to < among->size; to++) {
        fill(input + (size_t)to * count, count, among, to);
    }
}

static void verify_from_each(const team *among, size_t count, int to) {
    for (int from = 0; from < among->size; from++) {
        verify(output + (size_t)from * count, count, among, from, to);
    }
}

static void verify_rows(const team *among, void *gathered, const size_t *rows, size_t most,
                        int to) {
    const uint32_t *block = gathered;
    for (int from = 0; from < among->size; from++) {
        EXPECT(rows[from] == uneven(among, from, to, most));
        block = verify(block, rows[from] * COLUMNS, among, from, to);
    }
    free(gathered);
}

static void allreduce(const team *among, size_t count) {
    fill(input, count, among, ALL);
    check(reknit_allreduce(input, output, count, WORD, REKNIT_SUM, world, IN(among)));
    verify(output, count, among, ALL, ALL);
}

/* Only the hash checks these: another order of summation would give other bits. */
static void average_floats(const team *among, size_t count) {
    float *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = word(among, among->rank, ALL, i);
        values[i] = (float)(int16_t)bits / (float)(1 + (bits >> 16));
    }
    check(reknit_allreduce(values, values, count, REKNIT_FLOAT32, REKNIT_AVG, world, IN(among)));
    absorb(&local, values, count * sizeof *values);
    free(values);
}

static void reduce(const team *among, size_t count) {
    bool is_root = root_of(among) == among->rank;
    fill(input, count, among, ALL);
    check(reknit_reduce(input, is_root ? output : NULL, count, WORD, REKNIT_SUM, root_of(among),
                        world, IN(among)));
    verify(output, is_root ? count : 0, among, ALL, ALL);
}

static void broadcast(const team *among, size_t count) {
    fill(input, count, among, ALL);
    check(reknit_broadcast(input, output, count, WORD, root_of(among), world, IN(among)));
    verify(output, count, among, root_of(among), ALL);
}

static void allgather(const team *among, size_t count) {
    fill(input, count, among, ALL);
    check(reknit_allgather(input, output, count, WORD, world, IN(among)));
    verify_from_each(among, count, ALL);
}

static void gather(const team *among, size_t count) {
    bool is_root = root_of(among) == among->rank;
    fill(input, count, among, ALL);
    check(reknit_gather(input, is_root ? output : NULL, count, WORD, root_of(among), world,
                        IN(among)));
    verify_from_each(among, is_root ? count : 0, ALL);
}

static void gather_rows(const team *among, size_t count) {
    void *gathered = NULL;
    size_t rows[MOST_RANKS];
    size_t own = uneven(among, among->rank, ALL, count / COLUMNS);
    fill(input, own * COLUMNS, among, ALL);
    check(reknit_allgatherv(input, &gathered, rows, own, COLUMNS, WORD, world, IN(among)));
    verify_rows(among, gathered, rows, count / COLUMNS, ALL);
    gathered = NULL;
    check(reknit_gatherv(input, &gathered, rows, own, COLUMNS, WORD, root_of(among), world,
                         IN(among)));
    EXPECT((gathered != NULL) == (root_of(among) == among->rank));
    if (gathered) {
        verify_rows(among, gathered, rows, count / COLUMNS, ALL);
    }
}

static void scatter(const team *among, size_t count) {
    bool is_root = root_of(among) == among->rank;
    fill_for_each(among, count);
    check(reknit_scatter(is_root ? input : NULL, output, count, WORD, root_of(among), world,
                         IN(among)));
    verify(output, count, among, root_of(among), among->rank);
}

static void reduce_scatter(const team *among, size_t count) {
    fill_for_each(among, count);
    check(reknit_reduce_scatter(input, output, count, WORD, REKNIT_SUM, world, IN(among)));
    verify(output, count, among, ALL, among->rank);
}

static void reduce_scatter_unevenly(const team *among, size_t count) {
    size_t counts[MOST_RANKS] = {0};
    uint32_t *block = input;
    for (int to = 0; to < among->size; to++) {
        counts[to] = uneven(among, 0, to, count);
        block = fill(block, counts[to], among, to);
    }
    check(reknit_reduce_scatterv(input, input, counts, WORD, REKNIT_SUM, world, IN(among)));
    verify(input, counts[among->rank], among, ALL, among->rank);
}

static void alltoall(const team *among, size_t count) {
    fill_for_each(among, count);
    check(reknit_alltoall(input, output, count, WORD, world, IN(among)));
    verify_from_each(among, count, among->rank);
}

static void alltoall_unevenly(const team *among, size_t count) {
    size_t rows[MOST_RANKS];
    uint32_t *block = input;
    for (int to = 0; to < among->size; to++) {
        rows[to] = uneven(among, among->rank, to, count / COLUMNS);
        block = fill(block, rows[to] * COLUMNS, among, to);
    }
    void *gathered = NULL;
    check(reknit_alltoallv(input, rows, &gathered, rows, COLUMNS, WORD, world, IN(among)));
    verify_rows(among, gathered, rows, count / COLUMNS, among->rank);
}

/* Every rank starts its recv first. */
static void shift(const team *among, size_t count) {
    int to = (among->rank + 1) % among->size;
    int from = (among->rank + among->size - 1) % among->size;
    reknit_ticket ticket = 0;
    check(reknit_recv(output, count, WORD, from, world,
                      OPTIONS(.group = among->group, .ticket = &ticket)));
    fill(input, count, among, to);
    check(reknit_send(input, count, WORD, to, world, IN(among)));
    check(reknit_wait(ticket, world));
    verify(output, count, among, from, among->rank);
}

static void barrier(const team *among, size_t count) {
    (void)count;
    check(reknit_barrier(world, IN(among)));
}

static void make_every_call(team *among, size_t step, size_t most) {
    static void (*const calls[])(const team *, size_t) = {shift,
                                                          allreduce,
                                                          average_floats,
                                                          reduce,
                                                          broadcast,
                                                          allgather,
                                                          gather,
                                                          gather_rows,
                                                          scatter,
                                                          reduce_scatter,
                                                          reduce_scatter_unevenly,
                                                          alltoall,
                                                          alltoall_unevenly,
                                                          barrier};
    const size_t counts[] = {most, 7, 0, 1, 129};
    for (size_t i = 0; among->size > 0 && i < sizeof calls / sizeof *calls; i++) {
        among->salt = mix(mix(mix(shared, step), i), (uint64_t)among->size);
        calls[i](among, counts[(step + i) % (sizeof counts / sizeof *counts)]);
    }
}

/* The sidecar closes the socket when this trainer must end, and any call then says why. */
static void check_relayed(ssize_t length) {
    if (length <= 0) {
        check(reknit_barrier(world, NULL));
        EXPECT(false);
    }
}

static void talk(size_t step, size_t most) {
    if (relay < 0) {
        return;
    }
    everyone.salt = mix(shared, ~step);
    size_t count = uneven(&everyone, rank, rank ^ 1, most);
    const char *end = (const char *)fill(input, count, &everyone, rank ^ 1);
    for (const char *at = (const char *)input; at < end;) {
        ssize_t length = send(relay, at, (size_t)(end - at), MSG_NOSIGNAL);
        check_relayed(length);
        at += length;
    }
    count = uneven(&everyone, rank ^ 1, rank, most);
    for (size_t got = 0; got < count * sizeof *output;) {
        ssize_t length = recv(relay, (char *)output + got, count * sizeof *output - got, 0);
        check_relayed(length);
        got += (size_t)length;
    }
    verify(output, count, &everyone, rank ^ 1, rank);
}

static void open_relay(void) {
    int ends[2];
    if ((rank ^ 1) < everyone.size) {
        EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
        check(reknit_relay(ends[0], rank ^ 1, world));
        close(ends[0]);
        relay = ends[1];
    }
}

static void split(void) {
    reknit_group *group = NULL;
    check(reknit_split(rank % 2, -rank, &group, world, OPTIONS(.name = "half")));
    half = team_of(group);
    int members[MOST_RANKS];
    EXPECT(reknit_group_ranks(members, group) == (everyone.size + 1 - rank % 2) / 2);
    EXPECT(members[half.rank] == rank && members[half.size - 1] == rank % 2);
    check(reknit_split(half.rank < 2 ? 7 : -1, 0, &group, world, IN(&half)));
    quarter = team_of(group);
    EXPECT(quarter.rank == (half.rank < 2 ? half.rank : -1));
}

static size_t set_up(void) {
    everyone = (team){NULL, rank, reknit_size(world), 0};
    EXPECT(everyone.size <= MOST_RANKS);
    input = allocate((large + 129) * (size_t)everyone.size, sizeof *input);
    output = allocate((large + 129) * (size_t)everyone.size, sizeof *output);
    split();
    open_relay();
    make_every_call(&everyone, 0, 1000);
    pass("in-setup");
    make_every_call(&half, 1, 1000);
    for (size_t turn = 0; turn < 4; turn++) {
        talk(turn, 1000);
    }
    reknit_state state = {.struct_size = sizeof state};
    check(reknit_load_checkpoint(&state, world, NULL));
    if (state.step > 0) {
        EXPECT(state.shared_size == sizeof shared && state.local_size == sizeof local);
        memcpy(&shared, state.shared, sizeof shared);
        memcpy(&local, state.local, sizeof local);
    }
    mark("trainer_loaded", "\"step\":%" PRIu64, state.step);
    return reached = state.step;
}

/* Three neighbours, who differ from step to step, and overlap both halves. */
static team neighbours(size_t step) {
    int members[3];
    int count = everyone.size < 3 ? everyone.size : 3;
    for (int i = 0; i < count; i++) {
        members[i] = ((int)(step % 1000) + i) % everyone.size;
    }
    reknit_group *group = NULL;
    check(reknit_group_of(members, (size_t)count, "neighbours", &group, world));
    return team_of(group);
}

static void agree(void) {
    uint64_t all = 0;
    check(reknit_allreduce(&local, &all, 1, REKNIT_UINT64, REKNIT_SUM, world, NULL));
    shared = mix(shared, all);
}

/* One message stays under way for the whole step. */
static void train(size_t step) {
    pass_in_step("step", step);
    reached = step + 1;
    uint64_t message = local;
    check(reknit_send(&message, 1, REKNIT_UINT64, (rank + 1) % everyone.size, world,
                      OPTIONS(.name = "slow")));
    make_every_call(&everyone, step, large);
    talk(step, large);
    pass_in_step("groups", step);
    team near = neighbours(step);
    make_every_call(&half, step, large);
    make_every_call(&near, step + 1, large);
    make_every_call(&quarter, step + 2, large);
    check(reknit_recv(&message, 1, REKNIT_UINT64, (rank + everyone.size - 1) % everyone.size, world,
                      OPTIONS(.name = "slow")));
    local = mix(local, message);
    if (step % 2 == 1) {
        agree();
    }
}

static void save(size_t step) {
    struct timespec began;
    clock_gettime(CLOCK_MONOTONIC, &began);
    reknit_state state = {sizeof state, step, &shared, sizeof shared, &local, sizeof local};
    check(reknit_checkpoint(&state, world, NULL));
    mark("trainer_saved", "\"step\":%zu,\"began\":%ld.%09ld", step, began.tv_sec, began.tv_nsec);
}

static bool goes_on(size_t step) {
    if (!endless) {
        return step < steps;
    }
    bool stop = is_told_to("stop");
    check(reknit_allreduce(&stop, &stop, 1, REKNIT_BOOL, REKNIT_OR, world, NULL));
    return !stop;
}

int main(int count, char **arguments) {
    const argument known[] = {{"steps=", &steps}, {"first=", &first},     {"every=", &every},
                              {"large=", &large}, {"endless=", &endless}, {0}};
    read_arguments(count, arguments, known);
    mark("trainer_started", "\"steps\":%zu", steps);
    pass("init");
    check(reknit_init(&world, NULL));
    rank = reknit_rank(world);
    size_t step = set_up();
    while (goes_on(step)) {
        train(step++);
        bool scheduled = step >= first && (step - first) % every == 0;
        if (scheduled || (endless && reknit_checkpoint_due(world))) {
            save(step);
        }
    }
    agree();
    mark("trainer_result", "\"hash\":\"%016" PRIx64 "\",\"steps\":%zu", shared, step);
    check(reknit_finalize(world, NULL));
    reknit_close(world);
    return 0;
}
