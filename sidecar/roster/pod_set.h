/* The UIDs that a store reports from watch_pods. */
#pragma once

#include "roster/store.h"

/* Sorted, with no repeats. {0} is an empty one. */
typedef struct {
    char (*uids)[RK_UID_SIZE];
    size_t count;
    size_t capacity;
} rk_pod_set;

void rk_pod_set_free(rk_pod_set *set);

/* Each returns whether the set changed. A UID that no roster can hold is ignored. */
bool rk_pod_set_add(rk_pod_set *set, const char *uid);
bool rk_pod_set_remove(rk_pod_set *set, const char *uid);

bool rk_pod_set_equal(const rk_pod_set *a, const rk_pod_set *b);

void rk_pod_set_report(const rk_pod_set *set, rk_pods_handler *handler, void *context);
