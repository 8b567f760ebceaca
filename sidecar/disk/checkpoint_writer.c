#include "disk/checkpoint_writer.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"

enum {
    SEAL_PATIENCE_MS = 10000,
    SEAL_POLL_MS = 20,
    RETRY_MS = 30000, /* after a failure, and between complaints */
};

typedef enum {
    WRITE_UNFINISHED,
    WRITE_FAILED,
    WRITE_DONE
} write_state;

struct rk_checkpoint_writer {
    const rk_settings *settings;
    rk_journal *journal;
    rk_recovery *recovery;
    rk_events *events;
    int bell;

    /* Only the data thread sets these two, and it locks only to share `writing`. */
    rk_snapshot *waiting;
    rk_snapshot *writing;
    int64_t due_at;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    write_state state;
    _Atomic bool hurried; /* relaxed: it only ends a wait */

    int64_t complain_at;
};

/* The last writer seals. The chief sets the pace, so it waits to see that happen. */
static reknit_status seal(rk_checkpoint_writer *checkpoint_writer, const rk_snapshot *snapshot,
                          bool *sealed, rk_error *error) {
    int64_t deadline = rk_now_ms() + SEAL_PATIENCE_MS;
    for (;;) {
        RK_TRY(rk_disk_commit(checkpoint_writer->settings->checkpoint_dir, &snapshot->id, sealed,
                              error));
        if (*sealed || !snapshot->has_common ||
            atomic_load_explicit(&checkpoint_writer->hurried, memory_order_relaxed)) {
            return REKNIT_OK;
        }
        if (rk_now_ms() > deadline) {
            return RK_FAIL(error, REKNIT_UNAVAILABLE,
                           "other workers have yet to write their parts");
        }
        usleep(SEAL_POLL_MS * 1000);
    }
}

static reknit_status save(rk_checkpoint_writer *checkpoint_writer, const rk_snapshot *snapshot,
                          bool *sealed, rk_error *error) {
    RK_TRY(rk_snapshot_write(snapshot, checkpoint_writer->settings->checkpoint_dir, error));
    return seal(checkpoint_writer, snapshot, sealed, error);
}

static void tell_of_success(rk_checkpoint_writer *checkpoint_writer, uint64_t step,
                            int64_t began_at) {
    checkpoint_writer->complain_at = 0;
    rk_log(RK_INFO, "checkpoint_saved",
           RK_FIELDS(RK_NUMBER("step", step), RK_NUMBER("write_ms", rk_now_ms() - began_at)),
           "The checkpoint of step %" PRIu64 " is in checkpoint-dir.", step);
}

static void tell_of_failure(rk_checkpoint_writer *checkpoint_writer, uint64_t step,
                            const rk_error *error) {
    if (rk_now_ms() < checkpoint_writer->complain_at) {
        return;
    }
    checkpoint_writer->complain_at = rk_now_ms() + RETRY_MS;
    rk_emit_own(checkpoint_writer->events, RK_WARN, "checkpoint_not_saved",
                RK_FIELDS(RK_NUMBER("step", step), RK_TEXT("error", error->text)),
                "The checkpoint of step %" PRIu64
                " is not in checkpoint-dir. Training goes on, and a later one is tried.",
                step);
}

static void *run(void *argument) {
    rk_checkpoint_writer *checkpoint_writer = argument;
    pthread_mutex_lock(&checkpoint_writer->lock);
    for (;;) {
        while (!checkpoint_writer->writing || checkpoint_writer->state != WRITE_UNFINISHED) {
            pthread_cond_wait(&checkpoint_writer->changed, &checkpoint_writer->lock);
        }
        const rk_snapshot *snapshot = checkpoint_writer->writing;
        pthread_mutex_unlock(&checkpoint_writer->lock);
        int64_t began_at = rk_now_ms();
        bool sealed = false;
        rk_error error;
        reknit_status status = save(checkpoint_writer, snapshot, &sealed, &error);
        /* Told under the lock, so that no checkpoint after the line finds this write unfinished. */
        pthread_mutex_lock(&checkpoint_writer->lock);
        if (status != REKNIT_OK) {
            tell_of_failure(checkpoint_writer, snapshot->id.step, &error);
        } else if (sealed) {
            tell_of_success(checkpoint_writer, snapshot->id.step, began_at);
        }
        checkpoint_writer->state = status == REKNIT_OK ? WRITE_DONE : WRITE_FAILED;
        pthread_cond_broadcast(&checkpoint_writer->changed);
        eventfd_write(checkpoint_writer->bell, 1);
    }
    return NULL;
}

static void end_write(rk_checkpoint_writer *checkpoint_writer) {
    const rk_saved_id *id = &checkpoint_writer->writing->id;
    rk_recovery *recovery = checkpoint_writer->recovery;
    int64_t every = checkpoint_writer->settings->checkpoint_every_ms;
    bool done = checkpoint_writer->state == WRITE_DONE;
    checkpoint_writer->due_at = rk_now_ms() + (done ? every : RK_MIN(every, RETRY_MS));
    if (id->generation == recovery->generation) {
        rk_recovery_saved(recovery, id->position, done);
    }
    rk_snapshot_release(checkpoint_writer->writing, checkpoint_writer->journal);
    checkpoint_writer->writing = NULL;
    checkpoint_writer->state = WRITE_UNFINISHED;
}

bool rk_checkpoint_writer_collect(rk_checkpoint_writer *checkpoint_writer) {
    if (!checkpoint_writer->writing && !checkpoint_writer->waiting) {
        return true;
    }
    pthread_mutex_lock(&checkpoint_writer->lock);
    if (checkpoint_writer->state != WRITE_UNFINISHED) {
        end_write(checkpoint_writer);
    }
    if (!checkpoint_writer->writing && checkpoint_writer->waiting) {
        checkpoint_writer->writing = checkpoint_writer->waiting;
        checkpoint_writer->waiting = NULL;
        atomic_store_explicit(&checkpoint_writer->hurried, false, memory_order_relaxed);
        pthread_cond_broadcast(&checkpoint_writer->changed);
    }
    pthread_mutex_unlock(&checkpoint_writer->lock);
    return !checkpoint_writer->writing;
}

void rk_checkpoint_writer_hurry(rk_checkpoint_writer *checkpoint_writer) {
    atomic_store_explicit(&checkpoint_writer->hurried, true, memory_order_relaxed);
}

void rk_checkpoint_writer_submit(rk_checkpoint_writer *checkpoint_writer, rk_snapshot *snapshot) {
    if (checkpoint_writer->waiting) {
        rk_snapshot_release(checkpoint_writer->waiting, checkpoint_writer->journal);
    }
    checkpoint_writer->waiting = snapshot;
    rk_checkpoint_writer_hurry(checkpoint_writer);
    rk_checkpoint_writer_collect(checkpoint_writer);
}

bool rk_checkpoint_writer_due(rk_checkpoint_writer *checkpoint_writer) {
    return rk_checkpoint_writer_collect(checkpoint_writer) &&
           rk_now_ms() >= checkpoint_writer->due_at;
}

/* A journal that has no other room waits for the disk, which is better than failing. */
static bool finish_write(void *context) {
    rk_checkpoint_writer *checkpoint_writer = context;
    if (!checkpoint_writer->writing) {
        return false;
    }
    rk_checkpoint_writer_hurry(checkpoint_writer);
    pthread_mutex_lock(&checkpoint_writer->lock);
    while (checkpoint_writer->state == WRITE_UNFINISHED) {
        pthread_cond_wait(&checkpoint_writer->changed, &checkpoint_writer->lock);
    }
    pthread_mutex_unlock(&checkpoint_writer->lock);
    rk_checkpoint_writer_collect(checkpoint_writer);
    return true;
}

reknit_status rk_checkpoint_writer_start(const rk_settings *settings, rk_journal *journal,
                                         rk_recovery *recovery, rk_events *events, int bell,
                                         rk_checkpoint_writer **checkpoint_writer,
                                         rk_error *error) {
    *checkpoint_writer = rk_allocate(1, sizeof **checkpoint_writer);
    **checkpoint_writer = (rk_checkpoint_writer){.settings = settings,
                                                 .journal = journal,
                                                 .recovery = recovery,
                                                 .events = events,
                                                 .bell = bell,
                                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                                 .changed = PTHREAD_COND_INITIALIZER};
    journal->reclaim = finish_write;
    journal->reclaim_context = *checkpoint_writer;
    return rk_thread_start("disk-writer", run, *checkpoint_writer, error);
}
