#include "cli/notice.h"

#include <stdlib.h>
#include <unistd.h>

#include "cli/process.h"
#include "config/values.h"
#include "shm/channel.h"

#define PERIOD_VARIABLE "REKNIT_NOTICE_MS"

enum {
    DEFAULT_PERIOD_MS = 27000, /* a pod's usual 30 s, less time for the trainer to exit in */
    LONGEST_PERIOD_MS = 24 * 3600 * 1000,
};

reknit_status rk_notice_parse_period(const char *name, const char *text, int64_t *period_ms,
                                     rk_error *error) {
    uint32_t period = 0;
    if (rk_parse_count(text, 0, LONGEST_PERIOD_MS, &period, error) != REKNIT_OK) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "%s is \"%.80s\", but must be a whole number of milliseconds from 0 to %d",
                       name, text, LONGEST_PERIOD_MS);
    }
    *period_ms = period;
    return REKNIT_OK;
}

reknit_status rk_notice_period(int64_t *period_ms, rk_error *error) {
    const char *text = getenv(PERIOD_VARIABLE);
    *period_ms = DEFAULT_PERIOD_MS;
    return text && text[0] ? rk_notice_parse_period(PERIOD_VARIABLE, text, period_ms, error)
                           : REKNIT_OK;
}

reknit_status rk_notice_send(const char *source, int64_t period_ms, int *channel, rk_error *error) {
    rk_packet note = {.kind = RK_PACKET_NOTICE, .value = (uint64_t)period_ms};
    rk_text_copy(note.text, sizeof note.text, source);
    RK_TRY(rk_channel_connect(rk_sidecar_directory(), channel, error));
    reknit_status status = rk_channel_send(*channel, &note, error);
    if (status != REKNIT_OK) {
        close(*channel);
    }
    return status;
}
