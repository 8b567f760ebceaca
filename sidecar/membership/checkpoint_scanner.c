#include "membership/checkpoint_scanner.h"

#include "base/memory.h"
#include "base/worker.h"

struct rk_scanner {
    const rk_disk *disk;
    rk_control *control;
    rk_worker_thread *thread;
};

typedef struct {
    rk_rollback rollback;
    reknit_status status;
    rk_disk_scan found;
    rk_error error;
} scan_task;

static reknit_status scan(const rk_scanner *self, scan_task *task) {
    /* Only a job that is yet to begin has no generation. Later, a full disk can still be read. */
    if (task->rollback.generation == 0) {
        RK_TRY(rk_disk_check(self->disk->directory, &task->error));
        RK_TRY(rk_disk_write_owner(self->disk, &task->error));
    }
    return rk_disk_find_newest(self->disk, &task->rollback, &task->found, &task->error);
}

static void run_task(void *context, void *argument) {
    scan_task *task = argument;
    task->status = scan(context, task);
}

static void wake_member(void *context) {
    const rk_scanner *self = context;
    rk_control_wake(self->control);
}

reknit_status rk_scanner_start(const rk_disk *disk, rk_control *control, rk_scanner **scanner,
                               rk_error *error) {
    rk_scanner *self = *scanner = rk_allocate(1, sizeof *self);
    *self = (rk_scanner){.disk = disk, .control = control};
    rk_worker_options options = {.name = "disk-scanner",
                                 .task_size = sizeof(scan_task),
                                 .capacity = 1,
                                 .context = self,
                                 .run = run_task,
                                 .finished = wake_member};
    return rk_worker_thread_start(&options, &self->thread, error);
}

void rk_scanner_ask(rk_scanner *scanner, const rk_rollback *rollback) {
    bool accepted = rk_worker_submit(scanner->thread, &(scan_task){.rollback = *rollback});
    RK_ASSERT(accepted);
}

void rk_scanner_deliver(rk_scanner *scanner, rk_member *member) {
    scan_task task;
    if (rk_worker_collect(scanner->thread, &task)) {
        rk_member_scanned(member, task.status, &task.found, &task.error);
    }
}
