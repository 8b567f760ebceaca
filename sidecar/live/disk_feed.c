#include "live/disk_feed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/memory.h"

static reknit_status read_range(void *context, uint64_t offset, uint64_t length, uint8_t *place,
                                rk_error *error) {
    rk_disk_feed *feed = context;
    pthread_mutex_lock(&feed->lock);
    feed->offset = offset;
    feed->length = length;
    feed->place = feed->failed ? NULL : place;
    eventfd_write(feed->wake_fd, 1);
    while (feed->place) {
        pthread_cond_wait(&feed->changed, &feed->lock);
    }
    bool failed = feed->failed;
    pthread_mutex_unlock(&feed->lock);
    return failed ? RK_FAIL(error, REKNIT_UNAVAILABLE, "the trainer ended while it was saved")
                  : REKNIT_OK;
}

static void mark_done(void *context) {
    rk_disk_feed *feed = context;
    pthread_mutex_lock(&feed->lock);
    feed->done = true;
    eventfd_write(feed->wake_fd, 1);
    pthread_mutex_unlock(&feed->lock);
}

rk_disk_feed *rk_disk_feed_create(int wake_fd, rk_image_source *source) {
    rk_disk_feed *feed = rk_allocate(1, sizeof *feed);
    *feed = (rk_disk_feed){
        .wake_fd = wake_fd, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    *source = (rk_image_source){read_range, mark_done, feed};
    return feed;
}

void rk_disk_feed_destroy(rk_disk_feed *feed) {
    pthread_cond_destroy(&feed->changed);
    pthread_mutex_destroy(&feed->lock);
    free(feed);
}

bool rk_disk_feed_is_done(rk_disk_feed *feed) {
    pthread_mutex_lock(&feed->lock);
    bool done = feed->done;
    pthread_mutex_unlock(&feed->lock);
    return done;
}

bool rk_disk_feed_wants(rk_disk_feed *feed, uint64_t *offset, uint64_t *length) {
    pthread_mutex_lock(&feed->lock);
    bool wants = feed->place != NULL;
    *offset = feed->offset;
    *length = feed->length;
    pthread_mutex_unlock(&feed->lock);
    return wants;
}

void rk_disk_feed_add(rk_disk_feed *feed, const uint8_t *bytes, bool is_first) {
    pthread_mutex_lock(&feed->lock);
    uint8_t *place = feed->place;
    uint64_t length = place ? feed->length : 0;
    if (place && is_first) {
        memcpy(place, bytes, length);
    }
    for (uint64_t i = 0; !is_first && i < length; i++) {
        place[i] |= bytes[i];
    }
    pthread_mutex_unlock(&feed->lock);
}

static void wake_writer(rk_disk_feed *feed, bool failed) {
    pthread_mutex_lock(&feed->lock);
    feed->failed |= failed;
    feed->place = NULL;
    pthread_cond_signal(&feed->changed);
    pthread_mutex_unlock(&feed->lock);
}

void rk_disk_feed_deliver(rk_disk_feed *feed) {
    wake_writer(feed, false);
}

void rk_disk_feed_answer(rk_disk_feed *feed, const uint8_t *bytes) {
    if (bytes) {
        rk_disk_feed_add(feed, bytes, true);
    }
    wake_writer(feed, !bytes);
}
