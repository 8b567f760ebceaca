#include "membership/checkpoint_scanner.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/worker.h"
#include "disk/owner.h"

enum {
    /* The leader and this many slots hold leases, so that one loss does not free the directory. */
    SLOTS_WITH_LEASES = 2,
    LEASE_TIMEOUTS = 2,
    SHORTEST_LEASE_MS = 2000,
    RENEWALS_IN_A_LEASE = 5,
    LEAVE_MS = 2000
};

struct rk_scanner {
    const rk_disk *disk;
    rk_control *control;
    rk_events *events;
    rk_disk_lease lease;
    char description[RK_ERROR_SIZE];
    int64_t slow_after_ms;
    rk_worker_thread *scan_thread;
    rk_worker_thread *lease_thread;
    _Atomic bool claimed; /* by this member, which the roster shows only once the job begins */
    _Atomic bool leaving;

    /* The membership thread's. */
    int64_t asked_at;
    int64_t warn_at; /* of a slow scan; 0 if none is under way */
    int64_t renew_at;
    bool holding;
};

typedef struct {
    rk_rollback rollback;
    reknit_status status;
    rk_disk_scan found;
    rk_error error;
} scan_task;

typedef enum {
    RENEW,
    RENEW_BUT_MAY_END,
    DROP_OWN,
    DROP_ALL
} lease_task;

static reknit_status claim(rk_scanner *self, rk_error *error) {
    RK_TRY(rk_disk_claim(self->disk, &self->lease, self->description, error));
    self->claimed = true;
    return REKNIT_OK;
}

/* Another job took the directory while this one had no pods. If it has ended and saved nothing, as
 * when it was started by mistake, no harm is done. */
static reknit_status claim_again(rk_scanner *self, scan_task *task) {
    rk_error ignored;
    bool untouched =
        rk_disk_find_newest(self->disk, &(rk_rollback){0}, &task->found, &ignored) == REKNIT_OK &&
        (task->found.of_this_job ||
         task->found.newest.generation <= task->rollback.inherited.generation);
    return untouched ? claim(self, &task->error) : REKNIT_FAILED;
}

/* Only a job that is yet to begin has no generation. Later, a full disk can still be read. */
static reknit_status scan(rk_scanner *self, scan_task *task) {
    if (task->rollback.generation == 0) {
        RK_TRY(rk_disk_check(self->disk->directory, &task->error));
        RK_TRY(claim(self, &task->error));
        return rk_disk_find_start(self->disk, &task->found, &task->error);
    }
    if (rk_disk_check_owner(self->disk, &task->error) != REKNIT_OK) {
        RK_TRY(claim_again(self, task));
    }
    return rk_disk_find_newest(self->disk, &task->rollback, &task->found, &task->error);
}

static void run_scan(void *context, void *argument) {
    scan_task *task = argument;
    task->status = scan(context, task);
}

static void wake_member(void *context) {
    const rk_scanner *self = context;
    rk_control_wake(self->control);
}

static void run_lease_task(void *context, void *argument) {
    rk_scanner *self = context;
    const lease_task *task = argument;
    if (*task <= RENEW_BUT_MAY_END && !self->leaving) {
        rk_disk_lease lease = self->lease;
        lease.may_end = *task == RENEW_BUT_MAY_END;
        rk_disk_renew_lease(self->disk, &lease);
    } else {
        rk_disk_drop_lease(self->disk, *task == DROP_ALL ? NULL : &self->lease);
    }
}

reknit_status rk_scanner_start(const rk_scanner_options *options, rk_scanner **scanner,
                               rk_error *error) {
    const rk_identity *identity = &options->member->identity;
    int64_t timeout = options->member->heartbeat_timeout_ms;
    rk_scanner *self = *scanner = rk_allocate(1, sizeof *self);
    *self =
        (rk_scanner){.disk = options->disk,
                     .control = options->control,
                     .events = options->events,
                     .lease = {.holder = identity->incarnation,
                               .duration_ms = RK_MAX(LEASE_TIMEOUTS * timeout, SHORTEST_LEASE_MS)},
                     .slow_after_ms = RK_STALL_TIMEOUTS * timeout};
    rk_text_append(self->description, sizeof self->description, "%s (%s on %s)", options->job_name,
                   identity->pod, identity->node);
    rk_worker_options scans = {.name = "disk-scanner",
                               .task_size = sizeof(scan_task),
                               .capacity = 1,
                               .context = self,
                               .run = run_scan,
                               .finished = wake_member};
    RK_TRY(rk_worker_thread_start(&scans, &self->scan_thread, error));
    rk_worker_options leases = {.name = "disk-lease",
                                .task_size = sizeof(lease_task),
                                .capacity = 3,
                                .context = self,
                                .run = run_lease_task};
    return self->disk->directory[0] ? rk_worker_thread_start(&leases, &self->lease_thread, error)
                                    : REKNIT_OK;
}

void rk_scanner_ask(rk_scanner *scanner, const rk_rollback *rollback) {
    bool accepted = rk_worker_submit(scanner->scan_thread, &(scan_task){.rollback = *rollback});
    RK_ASSERT(accepted);
    scanner->asked_at = rk_now_ms();
    scanner->warn_at = scanner->asked_at + scanner->slow_after_ms;
}

static void report_if_slow(rk_scanner *self, int64_t now) {
    if (self->warn_at == 0 || now < self->warn_at) {
        return;
    }
    int64_t taken = now - self->asked_at;
    self->warn_at = now + taken;
    rk_emit_own(self->events, RK_WARN, "checkpoint_slow",
                RK_FIELDS(RK_TEXT("directory", self->disk->directory), RK_NUMBER("read_ms", taken)),
                "The job has waited %s to learn what checkpoint-dir holds. The disk is slow or "
                "hung, or another job has yet to leave it.",
                rk_text_duration(taken / 1000 * 1000).text);
}

static bool should_hold_lease(const rk_scanner *self, const rk_view *view) {
    const rk_roster *roster = &view->roster;
    if (rk_roster_ended(roster) || view->failure != REKNIT_OK) {
        return false;
    }
    if (roster->epoch == 0) {
        return self->claimed;
    }
    int seat = rk_roster_find(roster, view->incarnation);
    return roster->leader.incarnation == view->incarnation ||
           (seat != RK_NO_SLOT && seat < SLOTS_WITH_LEASES);
}

static void keep_lease(rk_scanner *self, const rk_view *view, int64_t now) {
    bool should = should_hold_lease(self, view);
    if (should && now >= self->renew_at) {
        self->holding = true;
        self->renew_at = now + self->lease.duration_ms / RENEWALS_IN_A_LEASE;
        bool may_end = view->roster.phase == RK_PHASE_PAUSED || view->notice.deadline_ms != 0;
        rk_worker_submit(self->lease_thread, &(lease_task){may_end ? RENEW_BUT_MAY_END : RENEW});
    } else if (!should && self->holding) {
        lease_task task = rk_roster_ended(&view->roster) ? DROP_ALL : DROP_OWN;
        self->holding = !rk_worker_submit(self->lease_thread, &task);
    }
}

void rk_scanner_service(rk_scanner *scanner, rk_member *member, const rk_view *view) {
    scan_task task;
    if (rk_worker_collect(scanner->scan_thread, &task)) {
        scanner->warn_at = 0;
        rk_member_scanned(member, task.status, &task.found, &task.error);
    }
    report_if_slow(scanner, rk_now_ms());
    if (scanner->lease_thread) {
        keep_lease(scanner, view, rk_now_ms());
    }
}

void rk_scanner_leave(rk_scanner *scanner) {
    scanner->leaving = true;
    if (scanner->lease_thread) {
        rk_worker_submit(scanner->lease_thread, &(lease_task){DROP_OWN});
        rk_worker_wait(scanner->lease_thread, LEAVE_MS);
    }
}
