#include "membership/checkpoint_scanner.h"

#include <semaphore.h>

#include "base/memory.h"
#include "base/thread.h"
#include "disk/disk.h"

struct rk_scanner {
    const char *directory;
    uint64_t mark;
    rk_control *control;
    sem_t asked;
    sem_t answered;

    /* The thread owns these between the two. */
    rk_rollback rollback;
    reknit_status status;
    rk_disk_scan scan;
    rk_error error;
};

static reknit_status scan(rk_scanner *self) {
    /* Only a job that is yet to begin has no generation. Later, a full disk can still be read. */
    if (self->rollback.generation == 0) {
        RK_TRY(rk_disk_check(self->directory, &self->error));
        RK_TRY(rk_disk_leave_mark(self->directory, self->mark, &self->error));
    }
    return rk_disk_find_newest(self->directory, &self->rollback, &self->scan, &self->error);
}

static void *run(void *argument) {
    rk_scanner *self = argument;
    for (;;) {
        if (sem_wait(&self->asked) == 0) {
            self->status = scan(self);
            sem_post(&self->answered);
            rk_control_wake(self->control);
        }
    }
    return NULL;
}

reknit_status rk_scanner_start(const char *directory, uint64_t mark, rk_control *control,
                               rk_scanner **scanner, rk_error *error) {
    rk_scanner *self = *scanner = rk_allocate(1, sizeof *self);
    *self = (rk_scanner){.directory = directory, .mark = mark, .control = control};
    sem_init(&self->asked, 0, 0);
    sem_init(&self->answered, 0, 0);
    return rk_thread_start("disk-scanner", run, self, error);
}

void rk_scanner_ask(rk_scanner *scanner, const rk_rollback *rollback) {
    scanner->rollback = *rollback;
    sem_post(&scanner->asked);
}

void rk_scanner_deliver(rk_scanner *scanner, rk_member *member) {
    if (sem_trywait(&scanner->answered) == 0) {
        rk_member_scanned(member, scanner->status, &scanner->scan, &scanner->error);
    }
}
