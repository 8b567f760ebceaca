#include "kube/pause.h"

#include "base/clock.h"
#include "base/status.h"

enum {
    SLICE_MS = 200
};

bool rk_kube_pause(int64_t milliseconds, bool (*keep_going)(void *context), void *context) {
    /* The clock's low digits are random enough for jitter. */
    int64_t left = milliseconds + rk_now_us() % (milliseconds / 4 + 1);
    for (; left > 0; left -= SLICE_MS) {
        if (keep_going && !keep_going(context)) {
            return false;
        }
        rk_sleep_ms(RK_MIN(left, SLICE_MS));
    }
    return true;
}
