#include "daemon/surveyor.h"

#include <semaphore.h>

#include "base/memory.h"
#include "daemon/thread.h"
#include "journal/vault.h"

struct rk_surveyor {
    const char *directory;
    uint64_t mark;
    rk_control *control;
    sem_t asked;
    sem_t answered;

    /* The thread owns these between the two. */
    rk_rollback rollback;
    reknit_status status;
    rk_survey survey;
    rk_error error;
};

static reknit_status survey(rk_surveyor *self) {
    /* Only a job that is yet to begin has no generation. Later, a full disk can still be read. */
    if (self->rollback.generation == 0) {
        RK_TRY(rk_vault_check(self->directory, &self->error));
        RK_TRY(rk_vault_leave_mark(self->directory, self->mark, &self->error));
    }
    return rk_vault_survey(self->directory, &self->rollback, &self->survey, &self->error);
}

static void *run(void *argument) {
    rk_surveyor *self = argument;
    for (;;) {
        if (sem_wait(&self->asked) == 0) {
            self->status = survey(self);
            sem_post(&self->answered);
            rk_control_wake(self->control);
        }
    }
    return NULL;
}

reknit_status rk_surveyor_start(const char *directory, uint64_t mark, rk_control *control,
                                rk_surveyor **surveyor, rk_error *error) {
    rk_surveyor *self = *surveyor = rk_allocate(1, sizeof *self);
    *self = (rk_surveyor){.directory = directory, .mark = mark, .control = control};
    sem_init(&self->asked, 0, 0);
    sem_init(&self->answered, 0, 0);
    return rk_thread_start("surveyor", run, self, error);
}

void rk_surveyor_ask(rk_surveyor *surveyor, const rk_rollback *rollback) {
    surveyor->rollback = *rollback;
    sem_post(&surveyor->asked);
}

void rk_surveyor_deliver(rk_surveyor *surveyor, rk_member *member) {
    if (sem_trywait(&surveyor->answered) == 0) {
        rk_member_surveyed(member, surveyor->status, &surveyor->survey, &surveyor->error);
    }
}
