#include "base/worker.h"

#include <criterion/criterion.h>
#include <semaphore.h>

enum {
    LONG_MS = 30000
};

static sem_t may_run, has_finished;

static void set_up(void) {
    sem_init(&may_run, 0, 0);
    sem_init(&has_finished, 0, 0);
}

TestSuite(worker, .init = set_up, .timeout = 60);

static void negate(void *context, void *task) {
    (void)context;
    sem_wait(&may_run);
    *(int *)task *= -1;
}

static void note_finished(void *context) {
    sem_post(context);
}

static rk_worker_thread *start(void (*finished)(void *)) {
    rk_worker_options options = {.name = "test",
                                 .task_size = sizeof(int),
                                 .capacity = 2,
                                 .context = &has_finished,
                                 .run = negate,
                                 .finished = finished};
    rk_worker_thread *worker;
    rk_error error;
    cr_assert_eq(rk_worker_thread_start(&options, &worker, &error), REKNIT_OK);
    return worker;
}

Test(worker, results_come_in_order_and_take_room_until_collected) {
    rk_worker_thread *worker = start(note_finished);
    int result = 0;
    cr_assert(rk_worker_submit(worker, &(int){1}));
    for (int task = 1; task <= 5; task++) {
        cr_assert(rk_worker_submit(worker, &(int){task + 1}));
        cr_assert_not(rk_worker_collect(worker, &result));
        sem_post(&may_run);
        sem_wait(&has_finished);
        cr_assert_not(rk_worker_submit(worker, &(int){99}));
        cr_assert(rk_worker_collect(worker, &result));
        cr_assert_eq(result, -task);
    }
}

Test(worker, a_task_without_a_result_frees_its_room_when_it_has_run) {
    rk_worker_thread *worker = start(NULL);
    for (int task = 0; task < 5; task++) {
        cr_assert(rk_worker_submit(worker, &task));
        cr_assert_not(rk_worker_wait(worker, 1));
        sem_post(&may_run);
        cr_assert(rk_worker_wait(worker, LONG_MS));
        cr_assert_not(rk_worker_collect(worker, &(int){0}));
    }
}
