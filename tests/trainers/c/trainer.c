/* A deterministic trainer that tests control from outside. See controls.h.
 *
 *     trainer CONTROLS [steps=N] [every=N] [large=FLOATS] [shared=BYTES] [local=BYTES]
 *                      [due=1] [endless=1] [in_place=1]
 *
 * With `due` it also checkpoints when one is due. `endless` does that too, and takes slow steps
 * until a worker is told to "stop"; its hash is that of a plain run of as many steps. `in_place`
 * keeps the shared part in the sidecar's memory. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "controls.h"

enum {
    SMALL = 13,
    MOST_RANKS = 24,
    RESUME_CALLS = 40,
    SLOW_STEP_US = 10000
};

static size_t size;

static size_t steps = 8;
static size_t every = 3; /* steps between checkpoints */
static size_t large = 250001;
static size_t shared_size = 4096;
static size_t local_size = 1024;
static size_t due;
static size_t endless;
static size_t in_place;

/* The first word of each is a running hash; the rest follows from it, and is checked on loading. */
static uint64_t *shared;
static uint64_t *local;

/* The magnitudes differ widely, so that another order of summation gives other bits. */
static void draw(float *values, size_t count) {
    uint64_t state = local[0] = mix(local[0], shared[0]);
    for (size_t i = 0; i < count; i++) {
        state = mix(state, i);
        values[i] = (float)(int16_t)(state >> 8) / (float)(1 + (state >> 44));
    }
}

static void spread(uint64_t *words, size_t bytes) {
    for (size_t i = 1; i < bytes / sizeof *words; i++) {
        words[i] = words[0] + i;
    }
}

static void restore(uint64_t *words, size_t bytes, const void *saved, size_t saved_bytes) {
    if (saved_bytes == bytes) {
        memcpy(words, saved, sizeof *words);
        spread(words, bytes);
    }
    if (saved_bytes != bytes || memcmp(words, saved, bytes) != 0) {
        mark("trainer_corrupt", "\"bytes\":%zu", saved_bytes);
        abort();
    }
}

/* A set of ranks as the bits of a number. */
static unsigned as_bits(const int *ranks, int count) {
    unsigned bits = 0;
    for (int i = 0; i < count; i++) {
        bits |= 1U << ranks[i];
    }
    return bits;
}

static unsigned active_ranks(void) {
    int ranks[MOST_RANKS];
    return as_bits(ranks, reknit_active(ranks, world));
}

static void exit_cleanly(int number) {
    static const char line[] = "{\"event\":\"trainer_exits_0\"}\n";
    (void)number;
    _exit(write(STDOUT_FILENO, line, sizeof line - 1) < 0);
}

static void join(void) {
    if (is_told_to("exit-0-on-sigterm")) {
        signal(SIGTERM, exit_cleanly);
    }
    reknit_pair dataset = {"dataset", is_told_to("change-dataset") ? "v2" : "v1"};
    reknit_init_options options = {
        .struct_size = sizeof options, .must_match = &dataset, .must_match_count = 1};
    mark("trainer_started", "\"dataset\":\"%s\"", dataset.value);
    pass("init");
    if (is_told_to("crash-at-start")) {
        exit(4);
    }
    check(reknit_init(&world, &options));
    rank = reknit_rank(world);
    size = (size_t)reknit_size(world);
    if (size > MOST_RANKS) {
        fprintf(stderr, "trainer: takes %d workers at most\n", MOST_RANKS);
        exit(2);
    }
    mark("trainer_joined", "\"size\":%zu", size);
}

static void set_up(void) {
    reknit_ticket ticket = 0;
    float scale[SMALL];
    uint64_t seed = mix(0, (uint64_t)rank + 1);
    local[0] = seed;
    pass("joined");
    for (int i = is_told_to("resume-by-itself") ? RESUME_CALLS : 0; i > 0; i--) {
        check(reknit_barrier(world, NULL));
    }
    check(reknit_broadcast(&seed, shared, 1, REKNIT_UINT64, (int)size - 1, world, NULL));
    draw(scale, SMALL);
    reknit_options named = {.struct_size = sizeof named, .name = "scale", .ticket = &ticket};
    pass("setup");
    check(reknit_allreduce(scale, scale, SMALL, REKNIT_FLOAT32, REKNIT_SUM, world, &named));
    pass("in-setup");
    check(reknit_wait(ticket, world));
    if (!is_told_to("change-setup")) {
        check(reknit_barrier(world, NULL));
    } else {
        check(reknit_allgather(scale, NULL, 0, REKNIT_FLOAT32, world, NULL));
    }
    absorb(shared, scale, sizeof scale);
}

static size_t load(void) {
    reknit_state state = {.struct_size = sizeof state};
    pass("load");
    check(reknit_load_checkpoint(&state, world, NULL));
    if (state.step > 0) {
        restore(shared, shared_size, state.shared, state.shared_size);
    }
    bool new_slot = state.local_size == 0 && reknit_is_elastic(world);
    if (state.step > 0 && local_size > 0 && !new_slot) {
        restore(local, local_size, state.local, state.local_size);
    }
    mark("trainer_loaded", "\"step\":%" PRIu64 ",\"local\":%zu,\"active\":%u", state.step,
         state.local_size, active_ranks());
    reached = state.step;
    return state.step;
}

static void gather_unevenly(size_t step) {
    float rows[3][2];
    draw(rows[0], 2);
    draw(rows[1], 2);
    draw(rows[2], 2);
    void *gathered = NULL;
    size_t *counts = allocate(size, sizeof *counts);
    check(reknit_allgatherv(rows, &gathered, counts, ((size_t)rank + step) % 4, 2, REKNIT_FLOAT32,
                            world, NULL));
    size_t total = 0;
    for (size_t i = 0; i < size; i++) {
        total += counts[i];
    }
    absorb(shared, gathered, total * sizeof rows[0]);
    free(gathered);
    free(counts);
}

/* Each rank brings 2 to the power of its rank, so the average shows who took part. Reports whenever
 * that or the stand-in for the root changes. Returns whether any worker is told to stop. */
static bool call_roll(size_t step, float *values) {
    static unsigned last_present;
    static int last_voice;
    reknit_ticket ticket = 0;
    reknit_options async = {.struct_size = sizeof async, .ticket = &ticket};
    for (size_t i = 0; i < large; i++) {
        values[i] = (float)(1 << rank);
    }
    pass_in_step("roll", step);
    check(reknit_allreduce(values, values, large, REKNIT_FLOAT32, REKNIT_AVG, world, &async));
    pass_in_step("in-roll", step);
    check(reknit_wait(ticket, world));
    int ranks[MOST_RANKS];
    unsigned present = as_bits(ranks, reknit_contributors(ranks, ticket, world));
    if (memcmp(values, values + 1, (large - 1) * sizeof *values) != 0) {
        mark("trainer_corrupt", "\"step\":%zu", step);
    }
    int voice = rank;
    check(reknit_broadcast(&voice, &voice, 1, REKNIT_INT32, (int)size - 1, world, NULL));
    if (present != last_present || voice != last_voice) {
        mark("trainer_roll",
             "\"step\":%zu,\"present\":%u,\"average\":%.9g,\"voice\":%d,\"active\":%u", step,
             present, (double)values[0], voice, active_ranks());
    }
    last_present = present;
    last_voice = voice;
    bool stop = is_told_to("stop");
    check(reknit_allreduce(&stop, &stop, 1, REKNIT_BOOL, REKNIT_OR, world, NULL));
    return stop;
}

static bool is_told_in_replay(const char *way) {
    return reknit_replaying(world) && is_told_to(way);
}

static void train(size_t step, float *gradient) {
    reknit_ticket ticket = 0;
    reknit_options async = {.struct_size = sizeof async, .ticket = &ticket};
    float loss[SMALL];
    if (local_size == 0) {
        local[0] = (uint64_t)rank;
    }
    pass_in_step("step", step);
    if (is_told_to("crash") && step == 1) {
        exit(3);
    }
    if (is_told_to("kill-pod") && step == 4) {
        kill(0, SIGKILL);
    }
    reached = step + 1;
    draw(loss, SMALL);
    if (is_told_in_replay("change-replayed-input")) {
        loss[SMALL - 1] += 1;
    }
    bool changed = is_told_to("change-call") || is_told_in_replay("change-replayed-call");
    check(reknit_allreduce(loss, loss, SMALL, REKNIT_FLOAT32, changed ? REKNIT_MAX : REKNIT_AVG,
                           world, NULL));
    absorb(shared, loss, sizeof loss);

    draw(gradient, large);
    draw(loss, SMALL);
    pass_in_step("transfer", step);
    check(reknit_allreduce(gradient, gradient, large, REKNIT_FLOAT32, REKNIT_SUM, world, &async));
    check(reknit_broadcast(loss, loss, SMALL, REKNIT_FLOAT32, (int)(step % size), world, &async));
    pass_in_step("in-transfer", step);
    check(reknit_wait(ticket, world));
    absorb(shared, gradient, large * sizeof *gradient);
    absorb(shared, loss, sizeof loss);
    gather_unevenly(step);
}

static void save(size_t step) {
    reknit_ticket ticket = 0;
    reknit_options async = {.struct_size = sizeof async, .ticket = &ticket};
    reknit_state state = {sizeof state, step, shared, shared_size, local, local_size};
    spread(shared, shared_size);
    spread(local, local_size);
    if (is_told_to("drift")) {
        shared[shared_size / sizeof *shared - 1] ^= 1;
    }
    pass_in_step("checkpoint", step);
    check(reknit_checkpoint(&state, world, &async));
    pass_in_step("in-checkpoint", step);
    check(reknit_wait(ticket, world));
}

static void train_from(size_t step) {
    float *gradient = allocate(large, sizeof *gradient);
    for (; endless || step < steps; step++) {
        if (endless && call_roll(step, gradient)) {
            steps = step;
            break;
        }
        train(step, gradient);
        if ((due || endless) && reknit_checkpoint_due(world)) {
            mark("trainer_due", "\"step\":%zu", step + 1);
            pass("due");
            save(step + 1);
        } else if ((step + 1) % every == 0) {
            save(step + 1);
        }
        if (endless && !reknit_replaying(world)) {
            usleep(SLOW_STEP_US);
        }
    }
    free(gradient);
}

static void finish(void) {
    reknit_ticket ticket = 0;
    reknit_options async = {.struct_size = sizeof async, .ticket = &ticket};
    uint64_t *locals = allocate(size, sizeof *locals);
    check(reknit_allgather(local, locals, 1, REKNIT_UINT64, world, NULL));
    absorb(shared, locals, size * sizeof *locals);
    free(locals);
    mark("trainer_result", "\"hash\":\"%016" PRIx64 "\",\"steps\":%zu", shared[0], steps);
    if (is_told_to("skip-finalize")) {
        exit(0);
    }
    pass("finalize");
    check(reknit_finalize(world, &async));
    pass("in-finalize");
    check(reknit_wait(ticket, world));
    pass("end");
    mark("trainer_done", "\"steps\":%zu", steps);
}

int main(int count, char **arguments) {
    const argument known[] = {
        {"steps=", &steps},        {"every=", &every},       {"large=", &large},
        {"shared=", &shared_size}, {"local=", &local_size},  {"due=", &due},
        {"endless=", &endless},    {"in_place=", &in_place}, {0}};
    read_arguments(count, arguments, known);
    join();
    if (in_place) {
        check(reknit_alloc((void **)&shared, shared_size, world));
    } else {
        shared = allocate(shared_size / sizeof *shared, sizeof *shared);
    }
    local = allocate(local_size / sizeof *local, sizeof *local);
    shared[0] = 0;
    set_up();
    train_from(load());
    finish();
    reknit_close(world);
    return is_told_to("fail-at-end") ? 9 : 0;
}
