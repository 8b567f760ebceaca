#include "roster/pod_set.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

void rk_pod_set_free(rk_pod_set *set) {
    free(set->items);
    *set = (rk_pod_set){0};
}

/* Gives the index that `uid` has, or would have. */
static bool find(const rk_pod_set *set, const char *uid, size_t *place) {
    *place = 0;
    while (*place < set->count && strcmp(set->items[*place].pod.uid, uid) < 0) {
        ++*place;
    }
    return *place < set->count && strcmp(set->items[*place].pod.uid, uid) == 0;
}

rk_listed_pod *rk_pod_set_find(const rk_pod_set *set, const char *uid) {
    size_t place;
    return find(set, uid, &place) ? &set->items[place] : NULL;
}

rk_listed_pod *rk_pod_set_add(rk_pod_set *set, const char *uid) {
    if (!uid[0] || strlen(uid) >= RK_UID_SIZE) {
        return NULL;
    }
    size_t place;
    if (!find(set, uid, &place)) {
        set->items = rk_grow(set->items, &set->capacity, set->count + 1, sizeof *set->items);
        rk_listed_pod *item = &set->items[place];
        memmove(item + 1, item, (set->count - place) * sizeof *item);
        *item = (rk_listed_pod){0};
        rk_text_copy(item->pod.uid, sizeof item->pod.uid, uid);
        set->count++;
    }
    return &set->items[place];
}

void rk_pod_set_remove(rk_pod_set *set, const char *uid) {
    size_t place;
    if (find(set, uid, &place)) {
        rk_listed_pod *item = &set->items[place];
        set->count--;
        memmove(item, item + 1, (set->count - place) * sizeof *item);
    }
}

void rk_pod_set_copy(rk_pod_set *to, const rk_pod_set *from) {
    to->count = from->count;
    if (from->count > 0) {
        to->items = rk_grow(to->items, &to->capacity, from->count, sizeof *to->items);
        memcpy(to->items, from->items, from->count * sizeof *to->items);
    }
}

static bool same_pod(const rk_pod *a, const rk_pod *b) {
    return strcmp(a->uid, b->uid) == 0 && strcmp(a->notice.source, b->notice.source) == 0 &&
           a->notice.deadline_ms == b->notice.deadline_ms && a->job_deleted == b->job_deleted;
}

bool rk_pod_set_equal(const rk_pod_set *a, const rk_pod_set *b) {
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count; i++) {
        equal = same_pod(&a->items[i].pod, &b->items[i].pod);
    }
    return equal;
}

void rk_pod_set_report(const rk_pod_set *set, rk_pods_handler *handler, void *context) {
    rk_pod *pods = rk_allocate(set->count, sizeof *pods);
    for (size_t i = 0; i < set->count; i++) {
        pods[i] = set->items[i].pod;
    }
    handler(context, pods, set->count);
    free(pods);
}
