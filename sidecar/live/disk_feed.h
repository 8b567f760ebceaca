/* Passes an image's bytes from the data thread, which alone may touch the trainers and the journal,
 * to the thread that writes checkpoint-dir. */
#pragma once

#include <pthread.h>

#include "base/image.h"
#include "shm/queue.h"

typedef struct rk_disk_feed {
    /* The data thread's. */
    struct rk_disk_feed *next;
    rk_span copy; /* the whole image, if it is in memory */

    int wake_fd;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t offset;
    uint64_t length;
    uint8_t *place; /* NULL unless the writer waits for bytes */
    bool failed;
    bool done;
} rk_disk_feed;

/* It signals `wake_fd`, an eventfd, when the writer wants bytes or is done. */
rk_disk_feed *rk_disk_feed_create(int wake_fd, rk_image_source *source);

/* Once it is done. */
void rk_disk_feed_destroy(rk_disk_feed *feed);

bool rk_disk_feed_is_done(rk_disk_feed *feed);

/* True if the writer waits for a range. */
bool rk_disk_feed_wants(rk_disk_feed *feed, uint64_t *offset, uint64_t *length);

/* For a range that comes in parts, each of which is zero where another is not. The first is given
 * as `is_first`. The writer gets them with rk_disk_feed_deliver. */
void rk_disk_feed_add(rk_disk_feed *feed, const uint8_t *bytes, bool is_first);
void rk_disk_feed_deliver(rk_disk_feed *feed);

/* Answers with that range, or with NULL fails this read and every later one. */
void rk_disk_feed_answer(rk_disk_feed *feed, const uint8_t *bytes);
