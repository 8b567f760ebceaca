#include "live/image.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/copy.h"
#include "live/disk_feed.h"
#include "live/sizing.h"
#include "protocol/recovery/processes.h"

enum {
    SHORTEST_INTERVAL_MS = 5000,
    COST_RATIO = 100, /* images take at most a hundredth of the time */
    /* A newcomer has no image, and asks sooner, so that replacements do not leave the job without.
     */
    NEWCOMERS_COST_RATIO = 30,
    GUESSED_BYTES_PER_MS = 1 << 20,
};

bool rk_images_due(rk_images *images, const rk_lent_sizes *sizes) {
    if (images->due_at == 0) {
        bool is_first = !images->context->recovery->held.boundary;
        int64_t cost = (int64_t)(sizes->image / GUESSED_BYTES_PER_MS);
        images->due_at = rk_now_ms() + (is_first ? 0 : NEWCOMERS_COST_RATIO * cost);
    }
    return rk_now_ms() >= images->due_at;
}

static void drop_kept(const rk_images *images) {
    rk_recovery_drop_image(images->context->recovery);
    rk_journal_trim(images->context->journal);
}

/* The older image stays until the new one is whole, if both fit. It never outlives its turn, or a
 * rollback would prefer it to a newer checkpoint on disk. */
static void make_room(rk_images *images, const rk_lent_sizes *sizes) {
    rk_live_context *context = images->context;
    if (!rk_sizing_fits_images(context, sizes, 2)) {
        drop_kept(images);
    }
    if (rk_sizing_fits_images(context, sizes, 1) &&
        !rk_arena_alloc(&context->journal->arena, sizes->image, &images->copy)) {
        drop_kept(images);
    }
}

static rk_image_source add_feed(rk_images *images) {
    rk_image_source source;
    rk_disk_feed *feed = rk_disk_feed_create(images->wake_fd, &source);
    feed->next = images->feeds;
    images->feeds = feed;
    return source;
}

static rk_image_layout layout_of(const rk_lent_sizes *sizes) {
    return (rk_image_layout){sizes->image, sizes->image - sizes->frozen, 0};
}

static void hold_trainers(rk_images *images, const rk_session *exporter,
                          const rk_lent_sizes *sizes) {
    images->holds_trainers = true;
    images->serial = exporter->serial;
    images->began_at = rk_now_ms();
    images->copied = images->holders = images->unconfirmed = 0;
    images->has_hash = sizes->frozen == 0;
    images->kind = RK_RANGE_IMAGE;
    images->rescue = (rk_rescue){0};
}

static void take_snapshot(rk_images *images, const rk_lent_sizes *sizes, bool is_chief) {
    rk_live_context *context = images->context;
    rk_image_layout layout = layout_of(sizes);
    rk_image_source source = add_feed(images);
    images->snapshot = rk_snapshot_take(context->journal, context->recovery, context->roster,
                                        is_chief, &layout, &source);
    if (!images->snapshot) {
        rk_recovery_saved(context->recovery, context->recovery->held.checkpoint, true);
    } else if (sizes->may_differ) {
        images->snapshot->contribution.shares = 1;
    }
}

/* The newest feed is this boundary's, if it is being saved and has no copy to read from. */
static rk_disk_feed *feed_from_trainer(const rk_images *images) {
    rk_disk_feed *feed = images->feeds;
    return feed && feed->copy.length == 0 && !feed->failed ? feed : NULL;
}

static void give_up(rk_images *images) {
    rk_live_context *context = images->context;
    rk_arena_unref(&context->journal->arena, &images->copy);
    rk_recovery_cannot_save_boundary(context->recovery, images->rescue.checkpoint);
    if (images->snapshot) {
        rk_recovery_saved(context->recovery, context->recovery->held.checkpoint, false);
        rk_snapshot_release(images->snapshot, context->journal);
        images->snapshot = NULL;
    } else if (feed_from_trainer(images)) {
        rk_disk_feed_answer(images->feeds, NULL);
    }
    images->drops_answer = rk_export_is_busy(&images->export);
    images->holds_trainers = false;
    images->serial = 0;
}

void rk_images_after_boundary(rk_images *images, const rk_lent_sizes *sizes, uint8_t flags,
                              bool is_chief) {
    rk_live_context *context = images->context;
    rk_sizing_log(context, sizes, &images->logged, images->events);
    if (!(flags & (RK_FLAG_IMAGE | RK_FLAG_SAVE))) {
        return;
    }
    if (images->holds_trainers) {
        give_up(images); /* they were being saved as they waited in this boundary */
    }
    uint32_t exporter;
    if (!rk_processes_find_at_boundary(context->recovery, &exporter)) {
        rk_recovery_saved(context->recovery, context->recovery->held.checkpoint, false);
        return;
    }
    hold_trainers(images, context->sessions[exporter], sizes);
    make_room(images, sizes);
    if (flags & RK_FLAG_SAVE) {
        take_snapshot(images, sizes, is_chief);
    }
}

/* No trainer need be there to hash its frozen bytes, so they are written with the rest. */
static void rescue_kept(rk_images *images, const rk_rescue *files) {
    rk_live_context *context = images->context;
    rk_span image = context->journal->image;
    rk_image_source source = add_feed(images);
    images->feeds->copy = image;
    rk_arena_ref(&context->journal->arena, image);
    rk_checkpoint_writer_submit(
        images->writer,
        rk_snapshot_take_files(context->journal, context->recovery, context->roster, files,
                               &(rk_image_layout){image.length, image.length, 0}, &source));
}

static void take_rescue_snapshot(rk_images *images) {
    rk_live_context *context = images->context;
    if (images->rescue.checkpoint != context->recovery->held.checkpoint) {
        give_up(images);
        return;
    }
    rk_image_source source = add_feed(images);
    images->has_hash = rk_image_frozen_length(&images->layout) == 0;
    images->snapshot = rk_snapshot_take_files(context->journal, context->recovery, context->roster,
                                              &images->rescue, &images->layout, &source);
}

void rk_images_rescue(rk_images *images, const rk_lent_sizes *sizes, const rk_rescue *files) {
    rk_live_context *context = images->context;
    const rk_recovery *recovery = context->recovery;
    if (files->checkpoint == recovery->held.image) {
        if (context->journal->image.length > 0) { /* or else it is on disk already */
            rescue_kept(images, files);
        }
        return;
    }
    if (sizes->partial > 0) {
        rk_recovery_cannot_save_boundary(context->recovery, files->checkpoint);
        return;
    }
    hold_trainers(images, context->sessions[0], sizes);
    images->rescue = *files;
    images->layout = layout_of(sizes);
    if (recovery->cursors[0].position < recovery->held.checkpoint) {
        take_rescue_snapshot(images);
    } else {
        images->kind = RK_RANGE_BOUNDARY_IMAGE;
        images->unconfirmed = recovery->processes;
    }
}

static rk_session *exporter_of(const rk_images *images) {
    for (uint32_t local = 0; local < images->context->recovery->processes; local++) {
        rk_session *session = images->context->sessions[local];
        if (session && session->serial == images->serial) {
            return session;
        }
    }
    return NULL;
}

static void release_trainers(rk_images *images) {
    int64_t now = rk_now_ms();
    images->due_at = now + RK_MAX(SHORTEST_INTERVAL_MS, COST_RATIO * (now - images->began_at));
    images->holds_trainers = false;
    images->serial = 0;
}

static void keep_copy(rk_images *images) {
    rk_live_context *context = images->context;
    if (images->snapshot) {
        images->feeds->copy = images->copy;
        rk_arena_ref(&context->journal->arena, images->copy);
    }
    rk_journal_keep_image(context->journal, &images->copy);
    rk_recovery_add_image(context->recovery, context->journal->committed.step);
}

static uint32_t next_copy_length(const rk_images *images) {
    return (uint32_t)RK_MIN(images->copy.length - images->copied, RK_STATE_CHUNK_BYTES);
}

static void report_unsaved_step(const rk_images *images) {
    uint64_t step = images->context->journal->committed.step;
    rk_emit_own(images->events, RK_WARN, "step_not_saved", RK_FIELDS(RK_NUMBER("step", step)),
                "A notice cannot save step %" PRIu64 ", as no job could resume exactly from where "
                "the trainers wait in it. Unless they go on, an older checkpoint stands.",
                step);
}

/* If any process has changed its regions, all are asked again, for an image of the step. */
static void take_confirmation(rk_images *images, const rk_exported *exported) {
    uint32_t processes = images->context->recovery->processes;
    const rk_state_range *range = &exported->range;
    if (images->unconfirmed == processes) {
        images->layout = (rk_image_layout){range->size, range->offset, 0};
        images->difference = 0;
    }
    images->difference += range->checksum;
    bool has_changed = exported->outcome == RK_RANGE_MISSING ||
                       (images->unconfirmed == 1 && images->difference != 0);
    if (has_changed && images->kind == RK_RANGE_BOUNDARY_IMAGE) {
        images->kind = RK_RANGE_STEP_IMAGE;
        images->unconfirmed = processes;
    } else if (exported->outcome != RK_RANGE_SENT || range->size != images->layout.length ||
               range->size == 0 || range->offset > range->size) {
        report_unsaved_step(images);
        give_up(images);
    } else if (--images->unconfirmed == 0) {
        take_rescue_snapshot(images);
    }
}

static void take_for_writer(rk_images *images, const rk_exported *exported) {
    rk_disk_feed_add(images->feeds, exported->bytes, images->holders == 0);
    if (images->holders != 0) {
        images->holders &= images->holders - 1;
    } else if (images->kind == RK_RANGE_STEP_IMAGE) {
        images->holders = exported->range.checksum;
    }
    if (images->holders == 0) {
        rk_disk_feed_deliver(images->feeds);
    }
}

/* The confirmations or the copy in memory come first, then the hash, and then whatever the writer
 * asks for. */
static void take_exported(rk_images *images, const rk_exported *exported) {
    rk_journal *journal = images->context->journal;
    if (images->drops_answer) {
        images->drops_answer = false;
    } else if (images->unconfirmed > 0) {
        take_confirmation(images, exported);
    } else if (exported->outcome != RK_RANGE_SENT) {
        give_up(images);
    } else if (images->copy.length > 0) {
        uint32_t length = next_copy_length(images);
        rk_copy_cold(rk_journal_bytes(journal, images->copy) + images->copied, exported->bytes,
                     length);
        images->copied += length;
    } else if (images->snapshot) {
        images->snapshot->contribution.image.frozen_hash = exported->range.checksum;
        images->has_hash = true;
    } else if (feed_from_trainer(images)) {
        take_for_writer(images, exported);
    }
}

static bool ask_process(rk_images *images, uint32_t local, const rk_state_range *range) {
    rk_session *session = images->context->sessions[local];
    /* One that has restarted meanwhile has nothing to give, and no thread to say so. */
    if (!session || session->cursor->waited_at == 0) {
        give_up(images);
        return true;
    }
    return rk_export_begin(&images->export, session, range);
}

static bool ask_to_confirm(rk_images *images) {
    bool of_step = images->kind == RK_RANGE_STEP_IMAGE;
    return ask_process(
        images, images->unconfirmed - 1,
        &(rk_state_range){.kind = of_step ? RK_RANGE_REPEATABLE : RK_RANGE_UNCHANGED});
}

static bool export_next(rk_images *images, rk_session *exporter) {
    rk_state_range range = {.kind = (uint8_t)images->kind};
    uint64_t length = 0;
    if (images->copy.length > 0 && images->copied == images->copy.length) {
        /* A member's image does not change between its report and the plan. */
        if (images->context->recovery->mode == RK_LIVE) {
            keep_copy(images);
        }
        return images->copy.length == 0;
    }
    if (images->copy.length > 0) {
        range.offset = images->copied;
        length = next_copy_length(images);
    } else if (images->snapshot && !images->has_hash) {
        range.kind = RK_RANGE_FROZEN_HASH;
    } else if (images->snapshot) {
        rk_checkpoint_writer_submit(images->writer, images->snapshot);
        images->snapshot = NULL;
        return true;
    } else if (!feed_from_trainer(images)) {
        release_trainers(images);
        return true;
    } else if (!rk_disk_feed_wants(images->feeds, &range.offset, &length)) {
        return false;
    }
    range.length = (uint32_t)length;
    if (images->holders != 0) {
        range.kind = RK_RANGE_STEP_PREVIOUS;
        return ask_process(images, (uint32_t)__builtin_ctzll(images->holders), &range);
    }
    return rk_export_begin(&images->export, exporter, &range);
}

static bool drive_copy(rk_images *images) {
    rk_exported exported;
    if (rk_export_is_busy(&images->export)) {
        if (!rk_export_finish(&images->export, images->context->sessions, &exported)) {
            return false;
        }
        take_exported(images, &exported);
        return true;
    }
    rk_session *exporter = exporter_of(images);
    if (!exporter) {
        give_up(images);
        return true;
    }
    return images->unconfirmed > 0 ? ask_to_confirm(images) : export_next(images, exporter);
}

static bool drive_feeds(rk_images *images) {
    rk_journal *journal = images->context->journal;
    bool moved = false;
    for (rk_disk_feed **link = &images->feeds; *link;) {
        rk_disk_feed *feed = *link;
        uint64_t offset;
        uint64_t length;
        if (rk_disk_feed_is_done(feed)) {
            *link = feed->next;
            rk_arena_unref(&journal->arena, &feed->copy);
            rk_disk_feed_destroy(feed);
            moved = true;
            continue;
        }
        if (feed->copy.length > 0 && rk_disk_feed_wants(feed, &offset, &length)) {
            rk_disk_feed_answer(feed, rk_journal_bytes(journal, feed->copy) + offset);
            moved = true;
        }
        link = &feed->next;
    }
    return moved;
}

bool rk_images_serve_writer(void *context) {
    rk_images *images = context;
    drive_feeds(images);
    return !feed_from_trainer(images);
}

static void close_restored(rk_images *images) {
    rk_checkpoint_reader_close_image(images->reader, images->on_disk);
    images->on_disk = NULL;
}

bool rk_images_drive(rk_images *images) {
    const rk_journal_state *held = &images->context->recovery->held;
    bool is_kept = images->on_disk_at > 0 && held->image == images->on_disk_at;
    if (!is_kept && held->checkpoint != images->on_disk_at) {
        close_restored(images);
    }
    bool moved = drive_feeds(images);
    return ((images->holds_trainers || images->drops_answer) && drive_copy(images)) || moved;
}

void rk_images_restored(rk_images *images, const rk_image_layout *layout, rk_disk_image *image) {
    rk_live_context *context = images->context;
    close_restored(images);
    images->on_disk = image;
    images->on_disk_layout = *layout;
    images->on_disk_at = context->recovery->held.checkpoint;
    if (images->on_disk_at == 0) {
        return; /* an inherited checkpoint is no part of this job's history */
    }
    rk_recovery_restored_boundary(context->recovery);
    rk_journal_keep_image(context->journal, &(rk_span){0});
    rk_recovery_add_image(context->recovery, context->journal->committed.step);
}

reknit_status rk_images_read(rk_images *images, const rk_state_range *range, rk_read *read,
                             rk_span *held, rk_span *bytes, rk_error *error) {
    rk_journal *journal = images->context->journal;
    uint64_t size = images->on_disk ? images->on_disk_layout.length : journal->image.length;
    if (range->offset > size || range->length > size - range->offset) {
        return RK_FAIL(error, REKNIT_INVALID, "it reads past the end of the saved state");
    }
    if (!images->on_disk) {
        *held = journal->image;
        rk_arena_ref(&journal->arena, *held);
        *bytes = (rk_span){held->offset + range->offset, range->length};
        *read = (rk_read){.done = true};
        return REKNIT_OK;
    }
    RK_TRY(rk_journal_alloc(journal, range->length, held, error));
    *bytes = *held;
    *read = (rk_read){.image = images->on_disk, .offset = range->offset, .span = *held};
    rk_checkpoint_reader_read_image(images->reader, read);
    return REKNIT_OK;
}

reknit_status rk_images_check_read(rk_images *images, const rk_read *read, rk_error *error) {
    if (read->status != REKNIT_OK) {
        *error = read->error;
        /* The rollback then looks into checkpoint-dir afresh. */
        rk_recovery_drop_image(images->context->recovery);
        return REKNIT_RESTART;
    }
    return REKNIT_OK;
}
