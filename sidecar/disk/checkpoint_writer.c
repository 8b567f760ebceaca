#include "disk/checkpoint_writer.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/worker.h"
#include "disk/owner.h"

enum {
    COMMIT_WAIT_MS = 10000, /* for the other workers' files, beyond the time that ours took */
    FIRST_POLL_MS = 20,
    LONGEST_POLL_MS = 1000,
    WATCH_MS = 100,
    RETRY_MS = 30000, /* after a failure, and between warnings */
    /* A disk that takes no bytes for this many heartbeat timeouts is taken to hang. */
    HUNG_TIMEOUTS = 2,
    /* A job that has nothing else to do waits for this many, as a bucket may upload in fsync. */
    LAST_WRITE_TIMEOUTS = 60,
};

typedef struct {
    rk_snapshot *snapshot; /* NULL to record that the run has finished */
    rk_saved_id last;
    uint64_t calls;
    reknit_status status;
    bool committed;
    rk_error error;
} write_task;

struct rk_checkpoint_writer {
    const rk_settings *settings;
    const rk_disk *disk;
    rk_journal *journal;
    rk_recovery *recovery;
    rk_events *events;
    int wake_fd;
    rk_worker_thread *thread;
    _Atomic bool hurried; /* relaxed: it only ends a wait */

    /* The rest is the data thread's. */
    bool (*serve)(void *context);
    void *serve_context;
    rk_snapshot *waiting;
    rk_snapshot *writing;
    bool cancelled; /* `writing` was, and its failure has been reported */
    bool has_written;
    bool ending;        /* so no later checkpoint will come */
    rk_saved_id newest; /* that was submitted */
    bool marks_newest;  /* this worker has its common file, and has yet to mark it as finished */
    bool marking;
    int64_t began_at;
    int64_t due_at;
    int64_t warn_of_failure_at;
    int64_t warn_of_delay_at;
};

/* The last worker to write commits. The chief sets the pace, so it waits to see that happen. */
static reknit_status save(rk_checkpoint_writer *writer, write_task *task) {
    const rk_disk_contribution *own = &task->snapshot->contribution;
    int64_t began_at = rk_now_ms();
    RK_TRY(rk_disk_check_owner(writer->disk, &task->error));
    RK_TRY(rk_disk_write(writer->disk, own, &task->snapshot->guard, &task->error));
    int64_t deadline = rk_now_ms() + (rk_now_ms() - began_at) + COMMIT_WAIT_MS;
    for (int64_t pause = FIRST_POLL_MS;; pause = RK_MIN(pause + pause / 4, LONGEST_POLL_MS)) {
        RK_TRY(rk_disk_check_owner(writer->disk, &task->error));
        RK_TRY(
            rk_disk_commit(writer->disk, &own->id, &own->rollback, &task->committed, &task->error));
        if (task->committed || !own->common ||
            atomic_load_explicit(&writer->hurried, memory_order_relaxed)) {
            return REKNIT_OK;
        }
        if (rk_now_ms() > deadline) {
            return RK_FAIL(&task->error, REKNIT_UNAVAILABLE,
                           "other workers have yet to write their parts");
        }
        rk_sleep_ms(pause);
    }
}

static void run_task(void *context, void *argument) {
    write_task *task = argument;
    rk_checkpoint_writer *writer = context;
    if (task->snapshot) {
        task->status = save(writer, task);
        rk_write_guard_end_source(&task->snapshot->guard);
    } else {
        task->status =
            rk_disk_write_finished(writer->disk->directory, &task->last, task->calls, &task->error);
    }
}

static void wake_data_thread(void *context) {
    const rk_checkpoint_writer *writer = context;
    eventfd_write(writer->wake_fd, 1);
}

static void report_failure(rk_checkpoint_writer *writer, uint64_t step, const rk_error *error) {
    if (rk_now_ms() < writer->warn_of_failure_at && !writer->ending) {
        return;
    }
    writer->warn_of_failure_at = rk_now_ms() + RETRY_MS;
    rk_emit_own(writer->events, RK_WARN, "checkpoint_not_saved",
                RK_FIELDS(RK_NUMBER("step", step), RK_TEXT("error", error->text)),
                "The checkpoint of step %" PRIu64 " is not in checkpoint-dir. %s", step,
                writer->ending ? "The job ends without it."
                               : "Training goes on, and a later one is tried.");
}

static void tell_recovery(rk_checkpoint_writer *writer, const rk_saved_id *id, bool written) {
    rk_recovery *recovery = writer->recovery;
    if (id->generation == recovery->generation) {
        rk_recovery_saved(recovery, id->position, written);
    }
}

static void end_write(rk_checkpoint_writer *writer, const write_task *task) {
    const rk_saved_id *id = &task->snapshot->contribution.id;
    bool written = task->status == REKNIT_OK;
    if (task->committed) {
        writer->warn_of_failure_at = 0;
        rk_log(RK_INFO, "checkpoint_saved",
               RK_FIELDS(RK_NUMBER("step", id->step),
                         RK_NUMBER("write_ms", rk_now_ms() - writer->began_at)),
               "The checkpoint of step %" PRIu64 " is in checkpoint-dir.", id->step);
    } else if (task->status == REKNIT_SYSTEM && id->epoch == 1 && !writer->has_written) {
        rk_error reason = task->error;
        rk_error_prefix(&reason, "the job's first checkpoint cannot be written");
        rk_recovery_fail(writer->recovery, REKNIT_FAILED, reason.text);
    } else if (!written && !writer->cancelled) {
        report_failure(writer, id->step, &task->error);
    }
    writer->has_written |= written;
    int64_t every = writer->settings->checkpoint_every_ms;
    writer->due_at = rk_now_ms() + (written ? every : RK_MIN(every, RETRY_MS));
    tell_recovery(writer, id, written);
    rk_snapshot_release(task->snapshot, writer->journal);
    writer->writing = NULL;
}

static int64_t hung_after_ms(const rk_checkpoint_writer *writer) {
    return HUNG_TIMEOUTS * writer->settings->heartbeat_timeout_ms;
}

static bool is_hung(rk_checkpoint_writer *writer) {
    return rk_write_guard_idle_ms(&writer->writing->guard) >= hung_after_ms(writer);
}

static void cancel(rk_checkpoint_writer *writer, rk_snapshot *snapshot) {
    rk_error error;
    rk_error_set(&error, "checkpoint-dir %s has not answered for %s, and the job cannot wait",
                 writer->disk->directory,
                 rk_text_duration(rk_write_guard_idle_ms(&writer->writing->guard)).text);
    report_failure(writer, snapshot->contribution.id.step, &error);
    tell_recovery(writer, &snapshot->contribution.id, false);
    rk_snapshot_cancel(snapshot, writer->journal);
    if (snapshot == writer->waiting) {
        rk_snapshot_release(snapshot, writer->journal);
        writer->waiting = NULL;
    } else {
        writer->cancelled = true;
    }
}

/* A write that makes progress is slow only once it delays the next one. */
static void report_if_slow(rk_checkpoint_writer *writer) {
    int64_t now = rk_now_ms();
    int64_t taken = now - writer->began_at;
    int64_t limit = RK_STALL_TIMEOUTS * writer->settings->heartbeat_timeout_ms;
    if (now < writer->warn_of_delay_at || taken < limit ||
        (taken < writer->settings->checkpoint_every_ms &&
         rk_write_guard_idle_ms(&writer->writing->guard) < limit)) {
        return;
    }
    writer->warn_of_delay_at = now + RK_MAX(taken, RETRY_MS);
    uint64_t step = writer->writing->contribution.id.step;
    rk_emit_own(writer->events, RK_WARN, "checkpoint_slow",
                RK_FIELDS(RK_NUMBER("step", step), RK_TEXT("directory", writer->disk->directory),
                          RK_NUMBER("write_ms", taken)),
                "checkpoint-dir is slow or hung: the checkpoint of step %" PRIu64
                " is still being written after %s, and no later one is saved meanwhile.",
                step, rk_text_duration(taken / 1000 * 1000).text);
}

static void watch_write(rk_checkpoint_writer *writer) {
    report_if_slow(writer);
    if (!is_hung(writer)) {
        return;
    }
    if (!writer->cancelled && rk_write_guard_holds_source(&writer->writing->guard)) {
        cancel(writer, writer->writing);
    }
    if (writer->waiting && rk_write_guard_holds_source(&writer->waiting->guard)) {
        cancel(writer, writer->waiting);
    }
}

static void begin_write(rk_checkpoint_writer *writer) {
    writer->writing = writer->waiting;
    writer->waiting = NULL;
    writer->cancelled = false;
    writer->began_at = writer->writing->guard.used_at = rk_now_ms();
    atomic_store_explicit(&writer->hurried, false, memory_order_relaxed);
    bool accepted = rk_worker_submit(writer->thread, &(write_task){.snapshot = writer->writing});
    RK_ASSERT(accepted);
}

bool rk_checkpoint_writer_collect(rk_checkpoint_writer *writer) {
    write_task task;
    if (writer->writing && rk_worker_collect(writer->thread, &task)) {
        end_write(writer, &task);
    }
    if (writer->writing) {
        watch_write(writer);
    } else if (writer->waiting) {
        begin_write(writer);
    }
    return !writer->writing;
}

int64_t rk_checkpoint_writer_timeout(const rk_checkpoint_writer *writer, int64_t timeout_ms) {
    return writer->writing || writer->marking ? rk_shorten_timeout(timeout_ms, WATCH_MS)
                                              : timeout_ms;
}

void rk_checkpoint_writer_hurry(rk_checkpoint_writer *writer) {
    atomic_store_explicit(&writer->hurried, true, memory_order_relaxed);
}

void rk_checkpoint_writer_submit(rk_checkpoint_writer *writer, rk_snapshot *snapshot) {
    if (writer->waiting) {
        rk_snapshot_release(writer->waiting, writer->journal);
    }
    writer->waiting = snapshot;
    writer->ending = false;
    writer->newest = snapshot->contribution.id;
    writer->marks_newest = snapshot->contribution.common != NULL;
    rk_checkpoint_writer_hurry(writer);
    rk_checkpoint_writer_collect(writer);
}

bool rk_checkpoint_writer_due(rk_checkpoint_writer *writer) {
    return rk_checkpoint_writer_collect(writer) && rk_now_ms() >= writer->due_at;
}

bool rk_checkpoint_writer_has_newest(const rk_checkpoint_writer *writer) {
    const rk_recovery *recovery = writer->recovery;
    return writer->newest.epoch == recovery->status.epoch &&
           writer->newest.position == recovery->held.checkpoint;
}

bool rk_checkpoint_writer_flush(rk_checkpoint_writer *writer) {
    writer->ending = true;
    if (rk_checkpoint_writer_collect(writer)) {
        return true;
    }
    rk_checkpoint_writer_hurry(writer);
    if (rk_write_guard_idle_ms(&writer->writing->guard) <
        LAST_WRITE_TIMEOUTS * writer->settings->heartbeat_timeout_ms) {
        return false;
    }
    if (writer->waiting || !writer->cancelled) {
        cancel(writer, writer->waiting ? writer->waiting : writer->writing);
    }
    return true;
}

/* A failure is passed over, as it only lets a later job repeat the end of this one. */
bool rk_checkpoint_writer_mark_finished(rk_checkpoint_writer *writer, uint64_t calls) {
    write_task task = {.last = writer->newest, .calls = calls};
    if (writer->marks_newest && !writer->writing &&
        writer->newest.position == writer->recovery->held.checkpoint) {
        writer->marks_newest = false;
        writer->marking = rk_worker_submit(writer->thread, &task);
        writer->began_at = rk_now_ms();
    }
    writer->marking = writer->marking && !rk_worker_collect(writer->thread, &task) &&
                      rk_now_ms() - writer->began_at < hung_after_ms(writer);
    return !writer->marking;
}

static bool serve_image(const rk_checkpoint_writer *writer) {
    return !writer->serve || writer->serve(writer->serve_context);
}

/* A journal that has no other room waits for a disk that makes progress, so that even a job that is
 * short of memory gets its checkpoints. A hung disk loses them instead. */
static bool give_memory_back(void *context) {
    rk_checkpoint_writer *writer = context;
    rk_checkpoint_writer_hurry(writer);
    while (writer->writing && !is_hung(writer)) {
        bool reads_image = rk_write_guard_holds_source(&writer->writing->guard);
        if (!serve_image(writer)) {
            return false;
        }
        if (rk_worker_wait(writer->thread, reads_image ? 1 : WATCH_MS)) {
            rk_checkpoint_writer_collect(writer);
            serve_image(writer); /* which lets go of the image */
            return true;
        }
        report_if_slow(writer);
    }
    rk_snapshot *holder = writer->writing && !writer->cancelled ? writer->writing : writer->waiting;
    if (holder) {
        cancel(writer, holder);
    }
    return holder != NULL;
}

void rk_checkpoint_writer_serve_with(rk_checkpoint_writer *writer, bool (*serve)(void *context),
                                     void *context) {
    writer->serve = serve;
    writer->serve_context = context;
}

reknit_status rk_checkpoint_writer_start(const rk_settings *settings, const rk_disk *disk,
                                         rk_journal *journal, rk_recovery *recovery,
                                         rk_events *events, int wake_fd,
                                         rk_checkpoint_writer **writer, rk_error *error) {
    rk_checkpoint_writer *self = *writer = rk_allocate(1, sizeof *self);
    *self = (rk_checkpoint_writer){.settings = settings,
                                   .disk = disk,
                                   .journal = journal,
                                   .recovery = recovery,
                                   .events = events,
                                   .wake_fd = wake_fd};
    journal->reclaim = give_memory_back;
    journal->reclaim_context = self;
    rk_worker_options options = {.name = "disk-writer",
                                 .task_size = sizeof(write_task),
                                 .capacity = 1,
                                 .context = self,
                                 .run = run_task,
                                 .finished = wake_data_thread};
    return rk_worker_thread_start(&options, &self->thread, error);
}
