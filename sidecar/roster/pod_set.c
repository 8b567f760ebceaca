#include "roster/pod_set.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

void rk_pod_set_free(rk_pod_set *set) {
    free(set->uids);
    *set = (rk_pod_set){0};
}

/* Gives the place that `uid` has, or would have. */
static bool find(const rk_pod_set *set, const char *uid, size_t *place) {
    *place = 0;
    while (*place < set->count && strcmp(set->uids[*place], uid) < 0) {
        ++*place;
    }
    return *place < set->count && strcmp(set->uids[*place], uid) == 0;
}

bool rk_pod_set_add(rk_pod_set *set, const char *uid) {
    size_t place;
    if (!uid[0] || strlen(uid) >= RK_UID_SIZE || find(set, uid, &place)) {
        return false;
    }
    set->uids = rk_grow(set->uids, &set->capacity, set->count + 1, RK_UID_SIZE);
    memmove(set->uids + place + 1, set->uids + place, (set->count - place) * RK_UID_SIZE);
    memset(set->uids[place], 0, RK_UID_SIZE);
    rk_text_copy(set->uids[place], RK_UID_SIZE, uid);
    set->count++;
    return true;
}

bool rk_pod_set_remove(rk_pod_set *set, const char *uid) {
    size_t place;
    if (!find(set, uid, &place)) {
        return false;
    }
    set->count--;
    memmove(set->uids + place, set->uids + place + 1, (set->count - place) * RK_UID_SIZE);
    return true;
}

bool rk_pod_set_equal(const rk_pod_set *a, const rk_pod_set *b) {
    return a->count == b->count &&
           (a->count == 0 || memcmp(a->uids, b->uids, a->count * RK_UID_SIZE) == 0);
}

void rk_pod_set_report(const rk_pod_set *set, rk_pods_handler *handler, void *context) {
    static const char none[1][RK_UID_SIZE];
    handler(context, set->count > 0 ? (const char(*)[RK_UID_SIZE])set->uids : none, set->count);
}
