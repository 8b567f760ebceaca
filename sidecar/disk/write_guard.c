#include "disk/write_guard.h"

#include <string.h>

#include "base/clock.h"

void rk_write_guard_init(rk_write_guard *guard, const rk_image_source *source) {
    *guard = (rk_write_guard){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .source = source ? *source : (rk_image_source){0},
                              .used_at = rk_now_ms()};
}

static reknit_status given_up(rk_error *error) {
    return RK_FAIL(error, REKNIT_UNAVAILABLE, "the write was given up");
}

reknit_status rk_write_guard_copy(rk_write_guard *guard, uint8_t *place, const void *bytes,
                                  size_t length, rk_error *error) {
    pthread_mutex_lock(&guard->lock);
    bool cancelled = guard->cancelled;
    if (!cancelled) {
        memcpy(place, bytes, length);
        guard->used_at = rk_now_ms();
    }
    pthread_mutex_unlock(&guard->lock);
    return cancelled ? given_up(error) : REKNIT_OK;
}

reknit_status rk_write_guard_read(rk_write_guard *guard, uint64_t offset, uint64_t length,
                                  uint8_t *place, rk_error *error) {
    pthread_mutex_lock(&guard->lock);
    rk_image_source source = guard->source;
    bool cancelled = guard->cancelled;
    guard->reading = !cancelled;
    pthread_mutex_unlock(&guard->lock);
    if (cancelled) {
        return given_up(error);
    }
    reknit_status status = source.read(source.context, offset, length, place, error);
    pthread_mutex_lock(&guard->lock);
    guard->reading = false;
    guard->used_at = rk_now_ms();
    cancelled = guard->cancelled;
    pthread_mutex_unlock(&guard->lock);
    if (cancelled || status != REKNIT_OK) {
        rk_write_guard_end_source(guard);
    }
    if (cancelled) {
        return given_up(error);
    }
    return status == REKNIT_OK ? REKNIT_OK : REKNIT_UNAVAILABLE;
}

void rk_write_guard_end_source(rk_write_guard *guard) {
    rk_image_source source = {0};
    pthread_mutex_lock(&guard->lock);
    if (!guard->reading) {
        source = guard->source;
        guard->source = (rk_image_source){0};
    }
    pthread_mutex_unlock(&guard->lock);
    if (source.done) {
        source.done(source.context);
    }
}

void rk_write_guard_cancel(rk_write_guard *guard) {
    pthread_mutex_lock(&guard->lock);
    guard->cancelled = true;
    pthread_mutex_unlock(&guard->lock);
    rk_write_guard_end_source(guard);
}

int64_t rk_write_guard_idle_ms(rk_write_guard *guard) {
    pthread_mutex_lock(&guard->lock);
    int64_t idle = guard->reading ? 0 : rk_now_ms() - guard->used_at;
    pthread_mutex_unlock(&guard->lock);
    return idle;
}

bool rk_write_guard_holds_source(rk_write_guard *guard) {
    pthread_mutex_lock(&guard->lock);
    bool holds = guard->source.done != NULL;
    pthread_mutex_unlock(&guard->lock);
    return holds;
}
