/* The pods that a store reports from watch_pods. */
#pragma once

#include "roster/store.h"

typedef struct {
    rk_pod pod;
    char node[RK_NAME_SIZE]; /* empty if unknown */
} rk_listed_pod;

/* Sorted by UID, with no repeats. {0} is an empty one. */
typedef struct {
    rk_listed_pod *items;
    size_t count;
    size_t capacity;
} rk_pod_set;

void rk_pod_set_free(rk_pod_set *set);

/* NULL if there is none. Valid until the set changes. */
rk_listed_pod *rk_pod_set_find(const rk_pod_set *set, const char *uid);

/* Finds the pod, or adds it with no notice. NULL for a UID that no roster can hold. */
rk_listed_pod *rk_pod_set_add(rk_pod_set *set, const char *uid);

void rk_pod_set_remove(rk_pod_set *set, const char *uid);

/* `to` must be a set already, if only {0}. */
void rk_pod_set_copy(rk_pod_set *to, const rk_pod_set *from);

/* Whether a report of each would say the same. */
bool rk_pod_set_equal(const rk_pod_set *a, const rk_pod_set *b);

void rk_pod_set_report(const rk_pod_set *set, rk_pods_handler *handler, void *context);
