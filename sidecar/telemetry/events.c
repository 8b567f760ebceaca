#include "telemetry/events.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/worker.h"

enum {
    MAX_QUEUED = 32, /* more than this are only logged */
    FLUSH_MS = 1000
};

typedef struct {
    rk_log_level level;
    const char *name;
    char sentence[RK_ERROR_SIZE + 64];
} queued_event;

struct rk_events {
    rk_worker_thread *recorder; /* NULL if the store keeps no events */
    atomic_bool leading;
};

static void record(void *context, void *task) {
    rk_store *store = context;
    const queued_event *event = task;
    store->record_event(store, event->level, event->name, event->sentence);
}

reknit_status rk_events_start(rk_store *store, rk_events **events, rk_error *error) {
    *events = rk_allocate(1, sizeof **events);
    rk_worker_options options = {.name = "events",
                                 .task_size = sizeof(queued_event),
                                 .capacity = MAX_QUEUED,
                                 .context = store,
                                 .run = record};
    return store->record_event ? rk_worker_thread_start(&options, &(*events)->recorder, error)
                               : REKNIT_OK;
}

void rk_events_set_leading(rk_events *events, bool leading) {
    events->leading = leading;
}

static void publish(rk_events *events, const queued_event *event, const rk_field *fields,
                    bool own) {
    rk_log(event->level, event->name, fields, "%s", event->sentence);
    if (events && events->recorder && (own || events->leading)) {
        rk_worker_submit(events->recorder, event);
    }
}

void rk_emit(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
             const char *format, ...) {
    queued_event queued = {.level = level, .name = event};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(queued.sentence, sizeof queued.sentence, format, arguments);
    va_end(arguments);
    publish(events, &queued, fields, false);
}

void rk_emit_own(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) {
    queued_event queued = {.level = level, .name = event};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(queued.sentence, sizeof queued.sentence, format, arguments);
    va_end(arguments);
    publish(events, &queued, fields, true);
}

void rk_events_flush(rk_events *events) {
    if (events->recorder) {
        rk_worker_wait(events->recorder, FLUSH_MS);
    }
    rk_log_flush();
}
