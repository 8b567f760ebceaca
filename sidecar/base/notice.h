/* A warning that a pod is about to be taken away. */
#pragma once

#include "base/status.h"

/* The sources that mean that the kubelet is stopping the trainer's container. */
#define RK_NOTICE_DELETION "deletion"
#define RK_NOTICE_HOOK "prestop"

enum {
    RK_NOTICE_SOURCE_SIZE = 128,
    /* What a pod can count on. A spot node may grant no more, whatever the grace period says. */
    RK_PLANNED_NOTICE_MS = 15000,
    RK_LONGEST_GRACE_SECONDS = 86400,
};

typedef struct {
    /* Empty for no notice. Such as "prestop", "sigterm", "deletion", "disruption", "aws" or
     * "taint:KEY". */
    char source[RK_NOTICE_SOURCE_SIZE];
    /* When the pod may end, on rk_now_ms's clock. 0 for a notice that names no time and may be
     * withdrawn: the member then gives its slot to a spare, but never leaves it empty. */
    int64_t deadline_ms;
} rk_notice;

static inline bool rk_notice_given(const rk_notice *notice) {
    return notice->source[0] != '\0';
}

/* How long a pod with this grace period may hold back its trainer's SIGTERM. What is beyond
 * RK_PLANNED_NOTICE_MS is never planned for: it only serves a worker that is late. */
static inline int64_t rk_notice_period_ms(int64_t grace_seconds) {
    int64_t grace_ms = RK_MIN(RK_MAX(grace_seconds, 0), RK_LONGEST_GRACE_SECONDS) * 1000;
    if (grace_ms > 2 * (int64_t)RK_PLANNED_NOTICE_MS) {
        return grace_ms - RK_PLANNED_NOTICE_MS;
    }
    int64_t usable_ms = grace_ms > 2000 ? grace_ms - 1000 : grace_ms / 2; /* the rest is to exit */
    return RK_MIN(usable_ms, RK_PLANNED_NOTICE_MS);
}

/* The one with the earlier deadline. */
static inline const rk_notice *rk_notice_sooner(const rk_notice *a, const rk_notice *b) {
    bool b_sooner = b->deadline_ms != 0 && (a->deadline_ms == 0 || b->deadline_ms < a->deadline_ms);
    return rk_notice_given(b) && (b_sooner || !rk_notice_given(a)) ? b : a;
}
