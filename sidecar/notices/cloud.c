#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "notices/poller.h"

enum {
    PERIOD_MS = 1000,
    MUTED_POLLS = 600,
    /* A pod with a deadline takes no slot, so an event that is further off gives it none yet. */
    NEAR_MS = 3 * 60 * 1000,
};

static const struct {
    const char *name;
    const char *origin;
    rk_warning_reader *read;
} CLOUDS[] = {
    [RK_CLOUD_AWS] = {"aws", "http://169.254.169.254", rk_read_aws},
    [RK_CLOUD_GCP] = {"gcp", "http://metadata.google.internal", rk_read_gcp},
    [RK_CLOUD_AZURE] = {"azure", "http://169.254.169.254", rk_read_azure},
};

rk_poller rk_poller_new(rk_cloud cloud) {
    RK_ASSERT(cloud != RK_CLOUD_OFF);
    const char *given = getenv(RK_METADATA_URL_VARIABLE);
    char *origin = rk_duplicate(given && given[0] ? given : CLOUDS[cloud].origin);
    char *last = origin + strlen(origin) - 1;
    if (*last == '/') {
        *last = '\0';
    }
    return (rk_poller){.cloud = cloud, .service = {.origin = origin}};
}

void rk_poller_free(rk_poller *poller) {
    curl_easy_cleanup(poller->service.easy);
    rk_buffer_free(&poller->service.body);
    free(poller->service.origin);
}

void rk_poller_poll(rk_poller *poller, rk_notice_handler *handler, void *context) {
    const char *name = CLOUDS[poller->cloud].name;
    rk_warning warning = {0};
    rk_error error;
    if (CLOUDS[poller->cloud].read(&poller->service, &warning, &error) != REKNIT_OK) {
        if (poller->muted_polls == 0) {
            rk_log(RK_WARN, "cloud_notices_unavailable",
                   RK_FIELDS(RK_TEXT("cloud", name), RK_TEXT("error", error.text)),
                   "The metadata service gives no answer to go by. Polling goes on, and other "
                   "notices still work.");
        }
        poller->muted_polls = MUTED_POLLS;
        return;
    }
    poller->service.answered = true;
    poller->muted_polls = RK_MAX(poller->muted_polls - 1, 0);
    bool near = warning.left_ms <= NEAR_MS;
    if (strcmp(warning.id, poller->reported.id) != 0 ||
        (near && poller->reported.left_ms > NEAR_MS)) {
        poller->reported = warning;
        rk_notice notice = {0};
        if (warning.id[0]) {
            rk_text_copy(notice.source, sizeof notice.source, name);
            notice.deadline_ms = near ? rk_now_ms() + warning.left_ms : 0;
        }
        handler(context, &notice);
    }
}

void rk_cloud_watch(rk_cloud cloud, rk_notice_handler *handler, void *context) {
    rk_poller poller = rk_poller_new(cloud);
    for (;;) {
        rk_poller_poll(&poller, handler, context);
        rk_sleep_ms(PERIOD_MS);
    }
}
