/* Stands between a write and the memory and image that it reads. A system call on a hung disk
 * cannot be interrupted, so another thread takes those back by cancelling the guard instead. */
#pragma once

#include <pthread.h>

#include "base/image.h"

typedef struct {
    pthread_mutex_t lock;
    rk_image_source source; /* {0} once it has ended */
    bool reading;           /* from the source, without the lock */
    bool cancelled;
    int64_t used_at;
} rk_write_guard;

/* `source` may be NULL. */
void rk_write_guard_init(rk_write_guard *guard, const rk_image_source *source);

/* For the thread that writes. A cancelled guard and a failed source are UNAVAILABLE. */
REKNIT_MUST_USE reknit_status rk_write_guard_copy(rk_write_guard *guard, uint8_t *place,
                                                  const void *bytes, size_t length,
                                                  rk_error *error);
REKNIT_MUST_USE reknit_status rk_write_guard_read(rk_write_guard *guard, uint64_t offset,
                                                  uint64_t length, uint8_t *place, rk_error *error);

/* Calls the source's `done`, unless that has been done. */
void rk_write_guard_end_source(rk_write_guard *guard);

/* The memory is not read after this returns. The source ends now, or after a read under way. */
void rk_write_guard_cancel(rk_write_guard *guard);

/* How long the write has asked for no bytes. Waiting for the source does not count. */
int64_t rk_write_guard_idle_ms(rk_write_guard *guard);

bool rk_write_guard_holds_source(rk_write_guard *guard);
