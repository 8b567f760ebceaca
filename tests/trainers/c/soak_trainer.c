/* The soak's trainer: `soak_trainer CONTROLS [ROUNDS]`.
 *
 * Without ROUNDS it trains until the file CONTROLS/stop exists. While CONTROLS/hoard does, it makes
 * no checkpoint and floods the journal. Its hash depends on the number of steps alone.
 * With $SOAK_LIVE it has live state too, and makes a boundary at every step. */
#include <assert.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "reknit.h"

enum {
    STEPS_PER_ROUND = 8,
    SMALL = 16,
    LARGE = 40001, /* floats, enough for the ring algorithm */
    FLOOD = 2 << 20,
    MOST_RANKS = 16,
    IDLE_US = 500,
};

enum {
    ORDER_STOP = 1,
    ORDER_HOARD = 2
};

/* Every word feeds the hash, so a damaged copy shows. */
typedef struct {
    uint64_t hash;
    uint64_t history[2047];
} part;

static const char *controls;
static const char *worker;
static reknit_world *world;
static uint64_t step;
static part shared;
static part local;
static float scale[SMALL]; /* from set-up, and in no checkpoint */

static bool is_live;
static float weights[LARGE];
static float momentum[LARGE];
static uint64_t frozen[(5 << 20) / sizeof(uint64_t)]; /* more than one chunk */
static const reknit_region regions[] = {
    {.name = "weights",
     .address = weights,
     .size = sizeof weights,
     .flags = REKNIT_REGION_PREVIOUS},
    {.name = "momentum", .address = momentum, .size = sizeof momentum},
    {.name = "frozen", .address = frozen, .size = sizeof frozen, .flags = REKNIT_REGION_FROZEN},
};
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

static void report(const char *event) {
    printf("{\"event\":\"%s\",\"pod\":\"%s\",\"pid\":%d,\"local_rank\":%s,\"rank\":%d,\"step\":"
           "%" PRIu64 ",\"round\":%" PRIu64 ",\"hash\":\"%016" PRIx64 "\"}\n",
           event, worker, getpid(), getenv("LOCAL_RANK"), reknit_rank(world), step,
           step / STEPS_PER_ROUND, shared.hash);
    fflush(stdout);
}

static void must(reknit_status status) {
    if (status != REKNIT_OK) {
        fprintf(stderr, "%s: %s\n", worker, reknit_error(world));
        report("trainer_stopped");
        exit(reknit_exit_code(status));
    }
}

static void stir(part *into, const void *bytes, size_t length) {
    for (size_t at = 0; at < length; at += sizeof(uint32_t)) {
        uint32_t word = 0;
        memcpy(&word, (const char *)bytes + at, sizeof word);
        into->hash = (into->hash ^ into->hash >> 31 ^ word) * 0xbf58476d1ce4e5b9 + 1;
    }
    into->history[into->hash % (sizeof into->history / sizeof *into->history)] = into->hash;
}

/* Of widely different magnitudes, so that another order of summation gives other bits. */
static void invent(float *values, size_t count) {
    stir(&local, &shared.hash, sizeof shared.hash);
    uint64_t state = local.hash;
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005 + 1;
        values[i] = (float)(int16_t)(state >> 48) * (float)(1 << (state >> 40 & 15));
    }
}

static int order_if_present(const char *name, int order) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", controls, name);
    return access(path, F_OK) == 0 ? order : 0;
}

/* Through a collective, so that every rank, and every replay, follows the same orders. */
static int agree_on_orders(void) {
    int orders = order_if_present("stop", ORDER_STOP) | order_if_present("hoard", ORDER_HOARD);
    must(reknit_allreduce(&orders, &orders, 1, REKNIT_INT32, REKNIT_OR, world, NULL));
    return orders;
}

static void update(const float *gradient) {
    if (reknit_borrowing(world)) {
        must(reknit_borrow(regions, COUNT_OF(regions), world));
    } else {
        for (size_t i = 0; i < LARGE; i++) {
            momentum[i] = momentum[i] / 2 + gradient[i];
            weights[i] = weights[i] / 2 + momentum[i];
        }
    }
    stir(&shared, momentum, sizeof momentum);
    stir(&shared, &frozen[shared.hash % COUNT_OF(frozen)], sizeof *frozen);
}

static void exchange(void) {
    static float gradient[LARGE];
    float note[SMALL];
    reknit_ticket ticket = 0;
    reknit_options async = {.struct_size = sizeof async, .ticket = &ticket};
    int root = (int)(step % (uint64_t)reknit_size(world));
    if (is_live) {
        stir(&local, weights, sizeof weights);
    }
    invent(gradient, LARGE);
    invent(note, SMALL);
    must(reknit_allreduce(gradient, gradient, LARGE, REKNIT_FLOAT32, REKNIT_AVG, world, &async));
    must(reknit_broadcast(note, note, SMALL, REKNIT_FLOAT32, root, world, &async));
    must(reknit_wait(ticket, world));
    stir(&shared, gradient, sizeof gradient);
    stir(&shared, note, sizeof note);
    stir(&shared, scale, sizeof scale);
    if (is_live) {
        update(gradient);
    }
}

static void gather_locals(void) {
    uint64_t hashes[MOST_RANKS] = {0};
    stir(&local, local.history, sizeof local.history);
    stir(&shared, shared.history, sizeof shared.history);
    must(reknit_allgather(&local.hash, hashes, 1, REKNIT_UINT64, world, NULL));
    stir(&shared, hashes, sizeof hashes);
}

static void flood(void) {
    static uint8_t bytes[FLOOD];
    must(reknit_broadcast(bytes, bytes, FLOOD, REKNIT_UINT8, 0, world, NULL));
}

static void set_up(void) {
    assert(reknit_size(world) <= MOST_RANKS);
    local.hash = (uint64_t)reknit_rank(world);
    invent(scale, SMALL);
    must(reknit_allreduce(scale, scale, SMALL, REKNIT_FLOAT32, REKNIT_SUM, world, NULL));

    reknit_state saved = {.struct_size = sizeof saved};
    must(reknit_load_checkpoint(&saved, world, NULL));
    step = saved.step;
    if (step > 0) {
        assert(saved.shared_size == sizeof shared && saved.local_size == sizeof local);
        memcpy(&shared, saved.shared, sizeof shared);
        memcpy(&local, saved.local, sizeof local);
    }
    /* Only a trainer that starts the job makes them, so any other has to borrow them. */
    for (size_t i = 0; is_live && step == 0 && i < COUNT_OF(frozen); i++) {
        frozen[i] = i * 0x9e3779b97f4a7c15;
    }
    if (is_live) {
        must(reknit_lend(regions, COUNT_OF(regions), world));
    }
    report("trainer_loaded");
}

int main(int count, char **arguments) {
    const char *directory = getenv("REKNIT_DIR");
    assert(count > 1 && directory);
    controls = arguments[1];
    worker = basename(directory);
    is_live = getenv("SOAK_LIVE");
    uint64_t last = count > 2 ? strtoull(arguments[2], NULL, 10) * STEPS_PER_ROUND : UINT64_MAX;

    report("trainer_started");
    must(reknit_init(&world, NULL));
    report("trainer_joined");
    set_up();
    while (step < last) {
        int orders = agree_on_orders();
        if (orders & ORDER_STOP && step % STEPS_PER_ROUND == 0) {
            break;
        }
        if (orders & ORDER_HOARD) {
            flood();
        }
        exchange();
        gather_locals();
        bool round_ends = ++step % STEPS_PER_ROUND == 0;
        reknit_state state = {sizeof state, step, &shared, sizeof shared, &local, sizeof local};
        if (is_live) {
            must(reknit_boundary(&state, world, NULL));
        } else if (!(orders & ORDER_HOARD) && (round_ends || reknit_checkpoint_due(world))) {
            must(reknit_checkpoint(&state, world, NULL));
        }
        if (round_ends) {
            report("round_done");
        }
        if (count == 2 && !reknit_replaying(world)) {
            usleep(IDLE_US);
        }
    }
    report("trainer_result");
    must(reknit_finalize(world, NULL));
    reknit_close(world);
    return 0;
}
