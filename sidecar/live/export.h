/* Has a trainer copy one chunk of its lent state into shared memory. */
#pragma once

#include "trainer/session.h"

/* {0} is an idle one. It outlives its trainer, whose session it names by serial. */
typedef struct {
    uint64_t serial;
    uint32_t local;
} rk_export;

typedef struct {
    rk_range_outcome outcome; /* NO_STATE if the trainer has ended, or answered nonsense */
    const uint8_t *bytes;     /* if SENT; they stay until the session's next export or its end */
    rk_state_range range;     /* as the trainer has answered it */
} rk_exported;

static inline bool rk_export_is_busy(const rk_export *export) {
    return export->serial != 0;
}

/* False if the session is busy with another. Its trainer must have a call waiting. */
bool rk_export_begin(rk_export *export, rk_session *session, const rk_state_range *range);

/* `sessions` go by local rank. True once it is over, which leaves the export idle. */
bool rk_export_finish(rk_export *export, rk_session *const *sessions, rk_exported *exported);
