/* Copies a boundary's lent state out of a trainer: into memory if it fits, and to checkpoint-dir.
 * The trainers stay in their call meanwhile, so that the state does not change. With a copy in
 * memory, they need not wait for the disk. */
#pragma once

#include "disk/checkpoint_reader.h"
#include "disk/checkpoint_writer.h"
#include "live/context.h"
#include "live/export.h"

typedef struct rk_disk_feed rk_disk_feed;

/* {0}, with the first five fields set, has no image. */
typedef struct {
    rk_live_context *context;
    rk_checkpoint_writer *writer;
    rk_checkpoint_reader *reader;
    rk_events *events;
    int wake_fd; /* an eventfd that wakes the data thread */

    rk_lent_sizes logged;
    int64_t due_at; /* 0 until the first boundary */

    /* The copy under way. */
    bool holds_trainers;
    rk_export export;
    uint64_t serial; /* of the session that it comes from */
    int64_t began_at;
    rk_span copy;
    uint64_t copied;
    rk_snapshot *snapshot; /* which goes to the writer once its frozen hash is known */
    bool has_hash;
    rk_range_kind kind;     /* of the image */
    bool drops_answer;      /* the export that is busy was for a copy that has been given up */
    rk_rescue rescue;       /* the files, if the leader has asked for this copy */
    uint32_t unconfirmed;   /* the processes that have yet to say that they can give that kind */
    rk_image_layout layout; /* as they have said */
    uint64_t difference;    /* from the previous bytes, in all */
    uint64_t holders;       /* the processes that have yet to add to the writer's range */
    rk_disk_feed *feeds;    /* for the snapshots that the writer may still read, newest first */

    rk_disk_image *on_disk; /* the image that was restored, while it is the newest */
    rk_image_layout on_disk_layout;
    uint64_t on_disk_at; /* its position */
} rk_images;

/* Whether this member asks for an image of the boundary that is about to begin. */
bool rk_images_due(rk_images *images, const rk_lent_sizes *sizes);

/* A boundary has completed with these flags. `is_chief` is for the snapshot. */
void rk_images_after_boundary(rk_images *images, const rk_lent_sizes *sizes, uint8_t flags,
                              bool is_chief);

/* Writes these files of a boundary, the common one among them, with all of its lent state: as it
 * was at the boundary if that can be had, or else as it is inside the step. */
void rk_images_rescue(rk_images *images, const rk_lent_sizes *sizes, const rk_rescue *files);

/* Takes over the image of the checkpoint that has just been read from checkpoint-dir. */
void rk_images_restored(rk_images *images, const rk_image_layout *layout, rk_disk_image *image);

/* For rk_checkpoint_writer_serve_with. The context is the rk_images. */
bool rk_images_serve_writer(void *context);

/* Returns whether it did anything. */
bool rk_images_drive(rk_images *images);

/* Gives `bytes`, a range of the newest checkpoint's image, within `held`, which is then the
 * caller's. They are there once `read` is done, and has passed the check below. */
REKNIT_MUST_USE reknit_status rk_images_read(rk_images *images, const rk_state_range *range,
                                             rk_read *read, rk_span *held, rk_span *bytes,
                                             rk_error *error);

/* The failure is RESTART, for a rollback. */
REKNIT_MUST_USE reknit_status rk_images_check_read(rk_images *images, const rk_read *read,
                                                   rk_error *error);
