/* A trainer whose calls are started by one thread and waited for by others, which also allocate.
 *
 *     threaded_trainer CONTROLS [steps=N] */
#include <pthread.h>
#include <stdlib.h>

#include "controls.h"

enum {
    CALLS = 4,
    CHECKPOINT_EVERY = 2
};

/* For each algorithm, and for a result that is copied out while its call runs. */
static const size_t counts[CALLS] = {3, 1100001, 70001, 1};

static size_t steps = 6;

typedef struct {
    pthread_t thread;
    reknit_ticket ticket;
    uint32_t *values;
    size_t count;
    size_t step;
} call;

static void *await(void *pointer) {
    const call *awaited = pointer;
    void *memory = NULL;
    bool complete = false;
    check(reknit_alloc(&memory, awaited->count, world));
    check(reknit_test(awaited->ticket, &complete, world));
    check(reknit_wait(awaited->ticket, world));
    reknit_free(memory, world);
    size_t size = (size_t)reknit_size(world);
    for (size_t i = 0; i < awaited->count; i++) {
        if (awaited->values[i] != size * (i + awaited->step) + size * (size - 1) / 2) {
            mark("trainer_corrupt", "\"step\":%zu", awaited->step);
            abort();
        }
    }
    return NULL;
}

static void start(call *made, size_t count, size_t step) {
    *made = (call){.values = allocate(count, sizeof *made->values), .count = count, .step = step};
    for (size_t i = 0; i < count; i++) {
        made->values[i] = (uint32_t)(i + step + (size_t)rank);
    }
    reknit_options async = {.struct_size = sizeof async, .ticket = &made->ticket};
    check(reknit_allreduce(made->values, made->values, count, REKNIT_UINT32, REKNIT_SUM, world,
                           &async));
    if (pthread_create(&made->thread, NULL, await, made) != 0) {
        abort();
    }
}

static void train(size_t step) {
    call calls[CALLS];
    pass_in_step("step", step);
    for (size_t i = 0; i < CALLS; i++) {
        start(&calls[i], counts[i], step);
    }
    pass_in_step("in-step", step);
    for (size_t i = 0; i < CALLS; i++) {
        pthread_join(calls[i].thread, NULL);
        free(calls[i].values);
    }
}

int main(int count, char **arguments) {
    const argument known[] = {{"steps=", &steps}, {0}};
    read_arguments(count, arguments, known);
    mark("trainer_started", "\"steps\":%zu", steps);
    check(reknit_init(&world, NULL));
    rank = reknit_rank(world);
    reknit_state state = {.struct_size = sizeof state};
    check(reknit_load_checkpoint(&state, world, NULL));
    for (size_t step = state.step; step < steps;) {
        train(step++);
        if (step % CHECKPOINT_EVERY == 0) {
            state = (reknit_state){sizeof state, step, &step, sizeof step, &rank, sizeof rank};
            check(reknit_checkpoint(&state, world, NULL));
        }
    }
    check(reknit_finalize(world, NULL));
    mark("trainer_done", "\"steps\":%zu", steps);
    reknit_close(world);
    return 0;
}
