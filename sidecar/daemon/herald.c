#include "daemon/herald.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/memory.h"
#include "daemon/thread.h"

enum {
    BACKLOG = 32,
    FLUSH_SECONDS = 1
};

typedef struct {
    rk_log_level level;
    const char *event;
    char sentence[RK_ERROR_SIZE + 64];
} announcement;

struct rk_herald {
    rk_store *store;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool leading;
    uint64_t queued;
    uint64_t recorded;
    announcement backlog[BACKLOG];
};

static void *record_events(void *argument) {
    rk_herald *herald = argument;
    pthread_mutex_lock(&herald->lock);
    for (;;) {
        while (herald->recorded == herald->queued) {
            pthread_cond_wait(&herald->changed, &herald->lock);
        }
        const announcement *next = &herald->backlog[herald->recorded % BACKLOG];
        pthread_mutex_unlock(&herald->lock);
        herald->store->record_event(herald->store, next->level, next->event, next->sentence);
        pthread_mutex_lock(&herald->lock);
        herald->recorded++;
        pthread_cond_broadcast(&herald->changed);
    }
    return NULL;
}

reknit_status rk_herald_start(rk_store *store, rk_herald **herald, rk_error *error) {
    *herald = rk_allocate(1, sizeof **herald);
    (*herald)->store = store;
    pthread_mutex_init(&(*herald)->lock, NULL);
    pthread_cond_init(&(*herald)->changed, NULL);
    return store->record_event ? rk_thread_start("events", record_events, *herald, error)
                               : REKNIT_OK;
}

void rk_herald_set_leading(rk_herald *herald, bool leading) {
    pthread_mutex_lock(&herald->lock);
    herald->leading = leading;
    pthread_mutex_unlock(&herald->lock);
}

static void publish(rk_herald *herald, const announcement *news, const rk_field *fields, bool own) {
    rk_log(news->level, news->event, fields, "%s", news->sentence);
    if (!herald || !herald->store->record_event) {
        return;
    }
    pthread_mutex_lock(&herald->lock);
    if ((own || herald->leading) && herald->queued - herald->recorded < BACKLOG) {
        herald->backlog[herald->queued++ % BACKLOG] = *news;
        pthread_cond_broadcast(&herald->changed);
    }
    pthread_mutex_unlock(&herald->lock);
}

void rk_announce(rk_herald *herald, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) {
    announcement news = {.level = level, .event = event};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(news.sentence, sizeof news.sentence, format, arguments);
    va_end(arguments);
    publish(herald, &news, fields, false);
}

void rk_announce_own(rk_herald *herald, rk_log_level level, const char *event,
                     const rk_field *fields, const char *format, ...) {
    announcement news = {.level = level, .event = event};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(news.sentence, sizeof news.sentence, format, arguments);
    va_end(arguments);
    publish(herald, &news, fields, true);
}

void rk_herald_flush(rk_herald *herald) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FLUSH_SECONDS;
    pthread_mutex_lock(&herald->lock);
    while (herald->recorded != herald->queued &&
           pthread_cond_timedwait(&herald->changed, &herald->lock, &deadline) == 0) {
    }
    pthread_mutex_unlock(&herald->lock);
}
