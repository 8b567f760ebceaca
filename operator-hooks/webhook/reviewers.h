/* The threads that answer reviews. Admission reads from the API, and one slow read must not hold up
 * other pods. One thread, the server's, calls all of these functions. */
#pragma once

#include "webhook/admission.h"

typedef struct rk_review rk_review;

struct rk_review {
    void *caller; /* NULL once it is abandoned */
    rk_buffer request;
    unsigned code; /* the reply's HTTP status */
    rk_buffer reply;
    rk_review *next;
};

typedef struct {
    rk_admission admission; /* each thread gets a `kube` of its own, unless `account` is NULL */
    const char *account;
    rk_json_limits limits;
    void (*answered)(void *context); /* called by any thread, once a review can be collected */
    void *context;
} rk_reviewers_options;

typedef struct rk_reviewers rk_reviewers;

REKNIT_MUST_USE reknit_status rk_reviewers_start(const rk_reviewers_options *options,
                                                 rk_reviewers **reviewers, rk_error *error);

/* Waits for the reviews that have begun, and frees all that were not collected. Accepts NULL. */
void rk_reviewers_stop(rk_reviewers *reviewers);

/* Takes `request` over. */
rk_review *rk_reviewers_submit(rk_reviewers *reviewers, void *caller, rk_buffer *request);

/* The review is freed, now or when it has been answered. */
void rk_reviewers_abandon(rk_reviewers *reviewers, rk_review *review);

/* An answered review, for the caller to free, or NULL. */
rk_review *rk_reviewers_collect(rk_reviewers *reviewers);

void rk_review_free(rk_review *review);
