#include "disk/checkpoint_reader.h"

#include <semaphore.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/worker.h"
#include "disk/owner.h"
#include "protocol/placement.h"

enum {
    MOST_TASKS = 3 /* a read, and the closing of the image in use and of one that came too late */
};

typedef struct {
    enum {
        RESTORE,
        READ_IMAGE,
        CLOSE_IMAGE
    } kind;
    bool finds_owner;
    rk_saved_id id; /* of the checkpoint to restore, if it has a position */
    bool is_inherited;
    rk_saved_id inherited;
    uint32_t slot;
    rk_slot_set parts;

    rk_disk_image *image;
    uint64_t offset;
    uint64_t length;
    uint8_t *place;

    rk_image_layout layout;
    bool found_finished;
    uint64_t finished_calls;
    reknit_status status;
    rk_error error;
} read_task;

/* The journal is the data thread's, so the reading thread asks it for the memory of each part. */
typedef struct {
    const rk_saved_entry *entry; /* for a set-up result, */
    const rk_slot_set *owners;   /* or the shared part, */
    uint32_t slot;               /* or else a local part */
    uint64_t length;
    uint8_t **place;
    reknit_status status;
    rk_error *error;
} place_request;

struct rk_checkpoint_reader {
    rk_checkpoint_reader_options options;
    rk_worker_thread *thread;
    _Atomic(place_request *) request;
    sem_t answered;
    rk_inherited inherited; /* set by the reading thread before its first request */

    /* The rest is the data thread's. */
    rk_read *queue;   /* oldest first */
    rk_read *running; /* the first, once the thread has it. NULL again if it is cancelled */
    uint32_t tasks;   /* that the thread has */
    rk_span filling;  /* a system call on a hung disk may still write here after a cancellation */
    int64_t warned_at;

    bool restoring;
    rk_read restore;
    read_task restored; /* what `restore` asks for, and then what it has found */
    rk_finished_run finished_run;
};

static void wake_data_thread(void *context) {
    const rk_checkpoint_reader *reader = context;
    eventfd_write(reader->options.wake_fd, 1);
}

static reknit_status ask_for_place(rk_checkpoint_reader *reader, place_request request,
                                   uint8_t **place, rk_error *error) {
    request.place = place;
    request.error = error;
    reader->request = &request;
    wake_data_thread(reader);
    while (sem_wait(&reader->answered) != 0) {
    }
    return request.status;
}

static reknit_status ask_for_entry(void *context, const rk_saved_entry *entry, uint8_t **place,
                                   rk_error *error) {
    return ask_for_place(context, (place_request){.entry = entry}, place, error);
}

static reknit_status ask_for_shared(void *context, const rk_slot_set *owners, uint64_t length,
                                    uint8_t **place, rk_error *error) {
    return ask_for_place(context, (place_request){.owners = owners, .length = length}, place,
                         error);
}

static reknit_status ask_for_local(void *context, uint32_t slot, uint64_t length, uint8_t **place,
                                   rk_error *error) {
    return ask_for_place(context, (place_request){.slot = slot, .length = length}, place, error);
}

/* An inherited checkpoint comes without its set-up results. A slot that the earlier job lacked gets
 * slot 0's part. */
static reknit_status restore(rk_checkpoint_reader *reader, read_task *task) {
    const rk_disk *disk = reader->options.disk;
    if (task->finds_owner) {
        RK_TRY(rk_disk_find_owner(disk, &task->error));
    }
    if (task->id.position == 0) {
        return REKNIT_OK;
    }
    task->found_finished =
        task->inherited.position > 0 &&
        rk_disk_read_finished(disk->directory, &task->inherited, &task->finished_calls);
    if (task->is_inherited) {
        reader->inherited.finished = task->found_finished;
        uint32_t *workers = &reader->inherited.workers;
        RK_TRY(rk_disk_read_workers(disk->directory, &task->id, workers, &task->error));
        rk_slot_set_add(&task->parts, task->slot < *workers ? task->slot : 0);
    }
    rk_disk_reader places = {reader, task->is_inherited ? NULL : ask_for_entry, ask_for_shared,
                             ask_for_local};
    RK_TRY(rk_disk_read(disk->directory, &task->id, &task->parts, &places, &task->error));
    return rk_disk_image_open(disk->directory, &task->id, &task->layout, &task->image,
                              &task->error);
}

static void run_task(void *context, void *argument) {
    read_task *task = argument;
    if (task->kind == RESTORE) {
        task->status = restore(context, task);
    } else if (task->kind == READ_IMAGE) {
        task->status =
            rk_disk_image_read(task->image, task->offset, task->length, task->place, &task->error);
    } else {
        rk_disk_image_close(task->image);
    }
}

static reknit_status place_entry(const rk_checkpoint_reader *reader, const rk_saved_entry *saved,
                                 rk_span *span, rk_error *error) {
    rk_journal *journal = reader->options.journal;
    rk_recovery *recovery = reader->options.recovery;
    bool partial = rk_slot_set_count(&saved->contributors) != recovery->workers;
    rk_entry entry = {.signature = saved->signature, .flags = partial ? RK_ENTRY_PARTIAL : 0};
    rk_call_kind kind = saved->signature.kind;
    if ((kind == RK_CALL_ALLREDUCE || kind == RK_CALL_BROADCAST) &&
        saved->result.length < rk_signature_bytes(&saved->signature)) {
        entry.flags |= RK_FLAG_LENT_RESULT | RK_ENTRY_DROPPED; /* only its hash was saved */
    }
    RK_TRY(rk_journal_alloc(journal,
                            saved->result.length + rk_entry_trailer_length(entry.flags, recovery),
                            &entry.span, error));
    rk_entry_write_trailer(&entry, journal->arena.base, recovery, NULL, &saved->contributors);
    rk_journal_append(journal, &entry);
    rk_recovery_add_entry(recovery, kind);
    *span = entry.span;
    return REKNIT_OK;
}

/* An inherited checkpoint is no part of the history that the recovery state counts. */
static reknit_status find_place(rk_checkpoint_reader *reader, const place_request *request) {
    const rk_checkpoint_reader_options *options = &reader->options;
    rk_journal *journal = options->journal;
    rk_checkpoint *checkpoint = &journal->committed;
    bool counts = !reader->restored.is_inherited;
    rk_span span;
    uint64_t skipped = 0;
    if (request->entry) {
        RK_TRY(place_entry(reader, request->entry, &span, request->error));
    } else if (request->owners) {
        skipped = sizeof *request->owners;
        RK_TRY(rk_journal_alloc(journal, skipped + request->length, &span, request->error));
        checkpoint->common = span;
        checkpoint->step = reader->restored.id.step;
        checkpoint->inherited = counts ? (rk_inherited){0} : reader->inherited;
        *rk_journal_owners(journal, checkpoint) = *request->owners;
        if (counts) {
            rk_recovery_add_checkpoint(options->recovery, &options->view->plan, request->owners);
        }
    } else {
        RK_TRY(rk_journal_alloc(journal, request->length, &span, request->error));
        checkpoint->locals[counts ? request->slot : reader->restored.slot] = span;
        if (counts) {
            rk_recovery_add_local(options->recovery, request->slot);
        }
    }
    rk_arena_ref(&journal->arena, span);
    reader->filling = span;
    *request->place = rk_journal_bytes(journal, span) + skipped;
    return REKNIT_OK;
}

static bool answer_request(rk_checkpoint_reader *reader) {
    place_request *request = atomic_exchange(&reader->request, NULL);
    if (!request) {
        return false;
    }
    rk_arena_unref(&reader->options.journal->arena, &reader->filling);
    if (reader->running) {
        request->status = find_place(reader, request);
    } else {
        request->status = RK_FAIL(request->error, REKNIT_UNAVAILABLE, "the read was given up");
    }
    sem_post(&reader->answered);
    return true;
}

static void submit(rk_checkpoint_reader *reader, const read_task *task) {
    bool accepted = rk_worker_submit(reader->thread, task);
    RK_ASSERT(accepted);
    reader->tasks++;
}

static void begin_read(rk_checkpoint_reader *reader) {
    rk_journal *journal = reader->options.journal;
    const rk_read *read = reader->running = reader->queue;
    if (read == &reader->restore) {
        submit(reader, &reader->restored);
        return;
    }
    rk_arena_ref(&journal->arena, read->span);
    reader->filling = read->span;
    submit(reader, &(read_task){.kind = READ_IMAGE,
                                .image = read->image,
                                .offset = read->offset,
                                .length = read->span.length,
                                .place = rk_journal_bytes(journal, read->span)});
}

static void end_read(rk_checkpoint_reader *reader, const read_task *task) {
    rk_read *read = reader->running;
    rk_arena_unref(&reader->options.journal->arena, &reader->filling);
    if (read) {
        rk_checkpoint_reader_cancel(reader, read);
        read->done = true;
        read->status = task->status;
        read->error = task->error;
    }
    if (read == &reader->restore) {
        reader->restored = *task;
        if (task->found_finished && task->inherited.step > reader->finished_run.step) {
            reader->finished_run = (rk_finished_run){task->inherited.step, task->finished_calls};
        }
    } else if (task->kind == RESTORE) {
        rk_checkpoint_reader_close_image(reader, task->image);
    }
}

/* The time between warnings doubles. */
static int64_t warning_due_at(const rk_checkpoint_reader *reader) {
    int64_t asked_at = reader->queue->asked_at;
    return asked_at + RK_MAX(RK_STALL_TIMEOUTS * reader->options.settings->heartbeat_timeout_ms,
                             2 * (reader->warned_at - asked_at));
}

static bool report_if_slow(rk_checkpoint_reader *reader) {
    if (!reader->queue || rk_now_ms() < warning_due_at(reader)) {
        return false;
    }
    reader->warned_at = rk_now_ms();
    int64_t taken = reader->warned_at - reader->queue->asked_at;
    rk_emit_own(reader->options.events, RK_WARN, "checkpoint_slow",
                RK_FIELDS(RK_TEXT("directory", reader->options.disk->directory),
                          RK_NUMBER("read_ms", taken)),
                "checkpoint-dir is slow or hung: this worker has waited %s for a read.",
                rk_text_duration(taken / 1000 * 1000).text);
    return true;
}

bool rk_checkpoint_reader_drive(rk_checkpoint_reader *reader) {
    if (!reader->queue && reader->tasks == 0) {
        return false;
    }
    bool moved = answer_request(reader);
    for (read_task task; rk_worker_collect(reader->thread, &task); moved = true) {
        reader->tasks--;
        if (task.kind != CLOSE_IMAGE) {
            end_read(reader, &task);
        }
    }
    if (reader->queue && reader->tasks == 0) {
        begin_read(reader);
    }
    return report_if_slow(reader) || moved;
}

int64_t rk_checkpoint_reader_timeout(const rk_checkpoint_reader *reader, int64_t timeout_ms) {
    return reader->queue
               ? rk_shorten_timeout(timeout_ms, RK_MAX(warning_due_at(reader) - rk_now_ms(), 0))
               : timeout_ms;
}

/* The link to `read` in the queue, or the one at the end. */
static rk_read **link_to(rk_checkpoint_reader *reader, const rk_read *read) {
    rk_read **link = &reader->queue;
    while (*link && *link != read) {
        link = &(*link)->next;
    }
    return link;
}

static void enqueue(rk_checkpoint_reader *reader, rk_read *read) {
    read->done = false;
    read->asked_at = rk_now_ms();
    read->next = NULL;
    *link_to(reader, NULL) = read;
    if (reader->tasks == 0) {
        begin_read(reader);
    }
}

void rk_checkpoint_reader_read_image(rk_checkpoint_reader *reader, rk_read *read) {
    enqueue(reader, read);
}

void rk_checkpoint_reader_cancel(rk_checkpoint_reader *reader, rk_read *read) {
    rk_read **link = link_to(reader, read);
    if (*link) {
        *link = read->next;
    }
    if (reader->running == read) {
        reader->running = NULL;
    }
}

void rk_checkpoint_reader_close_image(rk_checkpoint_reader *reader, rk_disk_image *image) {
    if (!image) {
        return;
    }
    for (rk_read *read = reader->queue; read; read = read->next) {
        if (read->image == image) {
            rk_checkpoint_reader_cancel(reader, read);
            read->done = true;
            read->status = RK_FAIL(&read->error, REKNIT_FAILED, "the saved state has been dropped");
        }
    }
    submit(reader, &(read_task){.kind = CLOSE_IMAGE, .image = image});
}

/* The local parts of which this slot keeps a replica. */
static void add_replicas(const rk_roster *roster, uint32_t slot, rk_slot_set *parts) {
    for (uint32_t owner = 0; owner < roster->slot_count; owner++) {
        uint32_t holders[RK_MAX_WORKERS];
        for (uint32_t i = rk_placement_holders(roster, owner, holders); i > 0; i--) {
            if (holders[i - 1] == slot && !roster->slots[owner].dropped) {
                rk_slot_set_add(parts, owner);
            }
        }
    }
}

/* False if the plan needs nothing of the disk. */
static bool begin_restore(rk_checkpoint_reader *reader) {
    const rk_view *view = reader->options.view;
    const rk_recovery *recovery = reader->options.recovery;
    const rk_rollback *rollback = &view->roster.rollback;
    read_task task = {.kind = RESTORE,
                      .finds_owner =
                          view->roster.policy.has_checkpoint_dir && view->roster.epoch == 1,
                      .is_inherited = view->plan.checkpoint == 0,
                      .inherited = rollback->inherited};
    if (view->plan.from_disk || rk_recovery_needs_inherited(recovery, view)) {
        task.id = task.is_inherited ? rollback->inherited : rollback->to;
        task.slot = (uint32_t)recovery->slot;
        if (!task.is_inherited) {
            rk_slot_set_add(&task.parts, task.slot);
            add_replicas(&view->roster, task.slot, &task.parts);
        }
    } else if (!task.finds_owner) {
        return false;
    }
    reader->restored = task;
    enqueue(reader, &reader->restore);
    return true;
}

reknit_status rk_checkpoint_reader_restore(rk_checkpoint_reader *reader, bool *done,
                                           rk_image_layout *layout, rk_disk_image **image,
                                           rk_error *error) {
    const rk_read *read = &reader->restore;
    reader->restoring = reader->restoring || begin_restore(reader);
    /* A job that only looks whether its pods share the directory does not wait for a hung one. */
    bool needless = reader->restored.id.position == 0 && reader->warned_at > read->asked_at;
    *done = !reader->restoring || read->done || needless;
    *image = NULL;
    if (!*done || !reader->restoring) {
        return REKNIT_OK;
    }
    *layout = reader->restored.layout;
    *image = reader->restored.image;
    reader->restored.image = NULL;
    rk_checkpoint_reader_abandon(reader);
    *error = read->error;
    return read->done ? read->status : REKNIT_OK;
}

void rk_checkpoint_reader_abandon(rk_checkpoint_reader *reader) {
    rk_checkpoint_reader_cancel(reader, &reader->restore);
    rk_checkpoint_reader_close_image(reader, reader->restored.image);
    reader->restored.image = NULL;
    reader->restoring = false;
}

rk_finished_run rk_checkpoint_reader_finished_run(const rk_checkpoint_reader *reader) {
    return reader->finished_run;
}

reknit_status rk_checkpoint_reader_start(const rk_checkpoint_reader_options *options,
                                         rk_checkpoint_reader **reader, rk_error *error) {
    rk_checkpoint_reader *self = *reader = rk_allocate(1, sizeof *self);
    self->options = *options;
    sem_init(&self->answered, 0, 0);
    rk_worker_options thread = {.name = "disk-reader",
                                .task_size = sizeof(read_task),
                                .capacity = MOST_TASKS,
                                .context = self,
                                .run = run_task,
                                .finished = wake_data_thread};
    return options->disk->directory[0] ? rk_worker_thread_start(&thread, &self->thread, error)
                                       : REKNIT_OK;
}
