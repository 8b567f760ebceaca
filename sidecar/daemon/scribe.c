#include "daemon/scribe.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "daemon/thread.h"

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

struct rk_scribe {
    const rk_settings *settings;
    rk_journal *journal;
    rk_herald *herald;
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
static reknit_status seal(rk_scribe *scribe, const rk_snapshot *snapshot, bool *sealed,
                          rk_error *error) {
    int64_t deadline = rk_now_ms() + SEAL_PATIENCE_MS;
    for (;;) {
        RK_TRY(rk_vault_seal(scribe->settings->checkpoint_dir, &snapshot->id, sealed, error));
        if (*sealed || !snapshot->has_common ||
            atomic_load_explicit(&scribe->hurried, memory_order_relaxed)) {
            return REKNIT_OK;
        }
        if (rk_now_ms() > deadline) {
            return RK_FAIL(error, REKNIT_UNAVAILABLE,
                           "other workers have yet to write their parts");
        }
        usleep(SEAL_POLL_MS * 1000);
    }
}

static reknit_status save(rk_scribe *scribe, const rk_snapshot *snapshot, bool *sealed,
                          rk_error *error) {
    RK_TRY(rk_snapshot_write(snapshot, scribe->settings->checkpoint_dir, error));
    return seal(scribe, snapshot, sealed, error);
}

static void tell_of_success(rk_scribe *scribe, uint64_t step, int64_t began_at) {
    scribe->complain_at = 0;
    rk_log(RK_INFO, "checkpoint_saved",
           RK_FIELDS(RK_NUMBER("step", step), RK_NUMBER("write_ms", rk_now_ms() - began_at)),
           "The checkpoint of step %" PRIu64 " is in checkpoint-dir.", step);
}

static void tell_of_failure(rk_scribe *scribe, uint64_t step, const rk_error *error) {
    if (rk_now_ms() < scribe->complain_at) {
        return;
    }
    scribe->complain_at = rk_now_ms() + RETRY_MS;
    rk_announce_own(scribe->herald, RK_WARN, "checkpoint_not_saved",
                    RK_FIELDS(RK_NUMBER("step", step), RK_TEXT("error", error->text)),
                    "The checkpoint of step %" PRIu64
                    " is not in checkpoint-dir. Training goes on, and a later one is tried.",
                    step);
}

static void *run(void *argument) {
    rk_scribe *scribe = argument;
    pthread_mutex_lock(&scribe->lock);
    for (;;) {
        while (!scribe->writing || scribe->state != WRITE_UNFINISHED) {
            pthread_cond_wait(&scribe->changed, &scribe->lock);
        }
        const rk_snapshot *snapshot = scribe->writing;
        pthread_mutex_unlock(&scribe->lock);
        int64_t began_at = rk_now_ms();
        bool sealed = false;
        rk_error error;
        reknit_status status = save(scribe, snapshot, &sealed, &error);
        /* Told under the lock, so that no checkpoint after the line finds this write unfinished. */
        pthread_mutex_lock(&scribe->lock);
        if (status != REKNIT_OK) {
            tell_of_failure(scribe, snapshot->id.step, &error);
        } else if (sealed) {
            tell_of_success(scribe, snapshot->id.step, began_at);
        }
        scribe->state = status == REKNIT_OK ? WRITE_DONE : WRITE_FAILED;
        pthread_cond_broadcast(&scribe->changed);
        eventfd_write(scribe->bell, 1);
    }
    return NULL;
}

static void end_write(rk_scribe *scribe) {
    const rk_saved_id *id = &scribe->writing->id;
    rk_ledger *ledger = scribe->journal->ledger;
    int64_t every = scribe->settings->checkpoint_every_ms;
    bool done = scribe->state == WRITE_DONE;
    scribe->due_at = rk_now_ms() + (done ? every : RK_MIN(every, RETRY_MS));
    if (id->generation == ledger->generation) {
        rk_ledger_saved(ledger, id->position, done);
    }
    rk_snapshot_release(scribe->writing, scribe->journal);
    scribe->writing = NULL;
    scribe->state = WRITE_UNFINISHED;
}

bool rk_scribe_collect(rk_scribe *scribe) {
    if (!scribe->writing && !scribe->waiting) {
        return true;
    }
    pthread_mutex_lock(&scribe->lock);
    if (scribe->state != WRITE_UNFINISHED) {
        end_write(scribe);
    }
    if (!scribe->writing && scribe->waiting) {
        scribe->writing = scribe->waiting;
        scribe->waiting = NULL;
        atomic_store_explicit(&scribe->hurried, false, memory_order_relaxed);
        pthread_cond_broadcast(&scribe->changed);
    }
    pthread_mutex_unlock(&scribe->lock);
    return !scribe->writing;
}

void rk_scribe_hurry(rk_scribe *scribe) {
    atomic_store_explicit(&scribe->hurried, true, memory_order_relaxed);
}

void rk_scribe_submit(rk_scribe *scribe, rk_snapshot *snapshot) {
    if (scribe->waiting) {
        rk_snapshot_release(scribe->waiting, scribe->journal);
    }
    scribe->waiting = snapshot;
    rk_scribe_hurry(scribe);
    rk_scribe_collect(scribe);
}

bool rk_scribe_due(rk_scribe *scribe) {
    return rk_scribe_collect(scribe) && rk_now_ms() >= scribe->due_at;
}

/* A journal that has no other room waits for the disk, which is better than failing. */
static bool finish_write(void *context) {
    rk_scribe *scribe = context;
    if (!scribe->writing) {
        return false;
    }
    rk_scribe_hurry(scribe);
    pthread_mutex_lock(&scribe->lock);
    while (scribe->state == WRITE_UNFINISHED) {
        pthread_cond_wait(&scribe->changed, &scribe->lock);
    }
    pthread_mutex_unlock(&scribe->lock);
    rk_scribe_collect(scribe);
    return true;
}

reknit_status rk_scribe_start(const rk_settings *settings, rk_journal *journal, rk_herald *herald,
                              int bell, rk_scribe **scribe, rk_error *error) {
    *scribe = rk_allocate(1, sizeof **scribe);
    **scribe = (rk_scribe){.settings = settings,
                           .journal = journal,
                           .herald = herald,
                           .bell = bell,
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .changed = PTHREAD_COND_INITIALIZER};
    journal->reclaim = finish_write;
    journal->reclaim_context = *scribe;
    return rk_thread_start("scribe", run, *scribe, error);
}
