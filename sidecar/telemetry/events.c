#include "telemetry/events.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/memory.h"
#include "base/thread.h"

enum {
    BACKLOG = 32,
    FLUSH_SECONDS = 1
};

typedef struct {
    rk_log_level level;
    const char *event;
    char sentence[RK_ERROR_SIZE + 64];
} announcement;

struct rk_events {
    rk_store *store;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool leading;
    uint64_t queued;
    uint64_t recorded;
    announcement backlog[BACKLOG];
};

static void *record_events(void *argument) {
    rk_events *events = argument;
    pthread_mutex_lock(&events->lock);
    for (;;) {
        while (events->recorded == events->queued) {
            pthread_cond_wait(&events->changed, &events->lock);
        }
        const announcement *next = &events->backlog[events->recorded % BACKLOG];
        pthread_mutex_unlock(&events->lock);
        events->store->record_event(events->store, next->level, next->event, next->sentence);
        pthread_mutex_lock(&events->lock);
        events->recorded++;
        pthread_cond_broadcast(&events->changed);
    }
    return NULL;
}

reknit_status rk_events_start(rk_store *store, rk_events **events, rk_error *error) {
    *events = rk_allocate(1, sizeof **events);
    (*events)->store = store;
    pthread_mutex_init(&(*events)->lock, NULL);
    pthread_cond_init(&(*events)->changed, NULL);
    return store->record_event ? rk_thread_start("events", record_events, *events, error)
                               : REKNIT_OK;
}

void rk_events_set_leading(rk_events *events, bool leading) {
    pthread_mutex_lock(&events->lock);
    events->leading = leading;
    pthread_mutex_unlock(&events->lock);
}

static void publish(rk_events *events, const announcement *news, const rk_field *fields, bool own) {
    rk_log(news->level, news->event, fields, "%s", news->sentence);
    if (!events || !events->store->record_event) {
        return;
    }
    pthread_mutex_lock(&events->lock);
    if ((own || events->leading) && events->queued - events->recorded < BACKLOG) {
        events->backlog[events->queued++ % BACKLOG] = *news;
        pthread_cond_broadcast(&events->changed);
    }
    pthread_mutex_unlock(&events->lock);
}

void rk_emit(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
             const char *format, ...) {
    announcement news = {.level = level, .event = event};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(news.sentence, sizeof news.sentence, format, arguments);
    va_end(arguments);
    publish(events, &news, fields, false);
}

void rk_emit_own(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) {
    announcement news = {.level = level, .event = event};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(news.sentence, sizeof news.sentence, format, arguments);
    va_end(arguments);
    publish(events, &news, fields, true);
}

void rk_events_flush(rk_events *events) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FLUSH_SECONDS;
    pthread_mutex_lock(&events->lock);
    while (events->recorded != events->queued &&
           pthread_cond_timedwait(&events->changed, &events->lock, &deadline) == 0) {
    }
    pthread_mutex_unlock(&events->lock);
}
