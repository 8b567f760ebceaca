#include "webhook/reviewers.h"

#include <libwebsockets.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "common/metrics.h"

enum {
    THREADS = 16,
    /* A parsed review takes many times its size, so only the first thread takes larger ones. */
    LARGE_REVIEW_SIZE = 128 << 10,
};

typedef struct {
    rk_reviewers *all;
    rk_admission admission;
    pthread_t thread;
} reviewer;

struct rk_reviewers {
    rk_reviewers_options options;
    reviewer threads[THREADS];
    size_t started;
    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    rk_review *waiting; /* oldest first */
    rk_review *answered;
    bool stopping;
};

void rk_review_free(rk_review *review) {
    rk_buffer_free(&review->request);
    rk_buffer_free(&review->reply);
    free(review);
}

/* The link that points to `review`, or else the list's last. */
static rk_review **link_to(rk_review **list, const rk_review *review) {
    while (*list && *list != review) {
        list = &(*list)->next;
    }
    return list;
}

/* Gives NULL at the list's end. */
static rk_review *unlink_at(rk_review **link) {
    rk_review *review = *link;
    if (review) {
        *link = review->next;
        review->next = NULL;
    }
    return review;
}

static void answer(const reviewer *self, rk_review *review) {
    int64_t began_us = rk_now_us();
    const rk_buffer *request = &review->request;
    cJSON *reply = NULL;
    rk_error error;
    if (rk_json_check_limits(request->data, request->length, self->all->options.limits, &error) !=
        REKNIT_OK) {
        review->code = HTTP_STATUS_REQ_ENTITY_TOO_LARGE;
        rk_put_format(&review->reply, "the body is too large: %s", error.text);
    } else {
        cJSON *parsed = rk_json_parse(request->data, request->length);
        reply = rk_admit(&self->admission, parsed);
        cJSON_Delete(parsed);
        review->code = reply ? HTTP_STATUS_OK : HTTP_STATUS_BAD_REQUEST;
        if (reply) {
            rk_json_print(&review->reply, reply);
        } else {
            rk_put_format(&review->reply, "the body is no AdmissionReview");
        }
    }
    rk_metrics_note_admission(reply, rk_now_us() - began_us);
    cJSON_Delete(reply);
}

static rk_review *take(const reviewer *self) {
    rk_review **link = &self->all->waiting;
    while (*link && (*link)->request.length > LARGE_REVIEW_SIZE && self != self->all->threads) {
        link = &(*link)->next;
    }
    return unlink_at(link);
}

static void *work(void *context) {
    const reviewer *self = context;
    rk_reviewers *all = self->all;
    pthread_mutex_lock(&all->lock);
    while (!all->stopping) {
        rk_review *review = take(self);
        if (!review) {
            pthread_cond_wait(&all->changed, &all->lock);
            continue;
        }
        pthread_mutex_unlock(&all->lock);
        answer(self, review);
        rk_buffer_free(&review->request);
        pthread_mutex_lock(&all->lock);
        if (review->caller) {
            *link_to(&all->answered, NULL) = review;
            all->options.answered(all->options.context);
        } else {
            rk_review_free(review);
        }
    }
    pthread_mutex_unlock(&all->lock);
    return NULL;
}

static reknit_status start_thread(rk_reviewers *all, rk_error *error) {
    reviewer *next = &all->threads[all->started];
    *next = (reviewer){.all = all, .admission = all->options.admission};
    if (all->options.account) {
        RK_TRY(rk_kube_open(all->options.account, &next->admission.kube, error));
    }
    if (pthread_create(&next->thread, NULL, work, next) != 0) {
        return RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
    }
    all->started++;
    return REKNIT_OK;
}

reknit_status rk_reviewers_start(const rk_reviewers_options *options, rk_reviewers **reviewers,
                                 rk_error *error) {
    rk_reviewers *all = rk_allocate(1, sizeof *all);
    *all = (rk_reviewers){.options = *options,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    while (all->started < THREADS) {
        reknit_status status = start_thread(all, error);
        if (status != REKNIT_OK) {
            rk_reviewers_stop(all);
            return status;
        }
    }
    *reviewers = all;
    return REKNIT_OK;
}

void rk_reviewers_stop(rk_reviewers *reviewers) {
    if (!reviewers) {
        return;
    }
    pthread_mutex_lock(&reviewers->lock);
    reviewers->stopping = true;
    pthread_cond_broadcast(&reviewers->changed);
    pthread_mutex_unlock(&reviewers->lock);
    for (size_t i = 0; i < THREADS; i++) {
        if (i < reviewers->started) {
            pthread_join(reviewers->threads[i].thread, NULL);
        }
        rk_kube_close(reviewers->threads[i].admission.kube);
    }
    *link_to(&reviewers->waiting, NULL) = reviewers->answered;
    while (reviewers->waiting) {
        rk_review_free(unlink_at(&reviewers->waiting));
    }
    free(reviewers);
}

rk_review *rk_reviewers_submit(rk_reviewers *reviewers, void *caller, rk_buffer *request) {
    rk_review *review = rk_allocate(1, sizeof *review);
    *review = (rk_review){.caller = caller, .request = *request};
    *request = (rk_buffer){0};
    pthread_mutex_lock(&reviewers->lock);
    *link_to(&reviewers->waiting, NULL) = review;
    pthread_cond_broadcast(&reviewers->changed);
    pthread_mutex_unlock(&reviewers->lock);
    return review;
}

void rk_reviewers_abandon(rk_reviewers *reviewers, rk_review *review) {
    pthread_mutex_lock(&reviewers->lock);
    review->caller = NULL;
    if (unlink_at(link_to(&reviewers->waiting, review)) ||
        unlink_at(link_to(&reviewers->answered, review))) {
        rk_review_free(review);
    }
    pthread_mutex_unlock(&reviewers->lock);
}

rk_review *rk_reviewers_collect(rk_reviewers *reviewers) {
    pthread_mutex_lock(&reviewers->lock);
    rk_review *review = unlink_at(&reviewers->answered);
    pthread_mutex_unlock(&reviewers->lock);
    return review;
}
