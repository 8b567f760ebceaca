#include "controller/placements.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "common/edit.h"

struct rk_placements {
    pthread_mutex_t lock;
    cJSON *pods; /* by UID, with only the fields that are read here */
};

rk_placements *rk_placements_new(void) {
    rk_placements *placements = rk_allocate(1, sizeof *placements);
    *placements = (rk_placements){PTHREAD_MUTEX_INITIALIZER, rk_json_new_object()};
    return placements;
}

void rk_placements_free(rk_placements *placements) {
    cJSON_Delete(placements->pods);
    free(placements);
}

static void put_pod(cJSON *pods, const cJSON *pod) {
    cJSON *kept = rk_json_put_object(pods, rk_json_text(pod, "metadata.uid"));
    rk_json_put_text(kept, "ring", rk_label_of(pod, RK_RING_LABEL));
    rk_json_put_text(rk_json_put_object(kept, "metadata"), "namespace",
                     rk_json_text(pod, "metadata.namespace"));
    rk_json_put_text(rk_json_put_object(kept, "spec"), "nodeName",
                     rk_json_text(pod, "spec.nodeName"));
}

bool rk_placements_record(rk_placements *placements, rk_kube_change change, const cJSON *pod) {
    const char *uid = rk_json_text(pod, "metadata.uid");
    pthread_mutex_lock(&placements->lock);
    const cJSON *known = rk_json_member(placements->pods, uid);
    bool news = change != RK_KUBE_DELETED &&
                !(known && rk_json_is(known, "spec.nodeName", rk_json_text(pod, "spec.nodeName")));
    if (change == RK_KUBE_DELETED) {
        cJSON_DeleteItemFromObjectCaseSensitive(placements->pods, uid);
    } else if (news) {
        put_pod(placements->pods, pod);
    }
    pthread_mutex_unlock(&placements->lock);
    return news;
}

void rk_placements_replace(rk_placements *placements, const cJSON *pods) {
    cJSON *fresh = rk_json_new_object();
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pods) {
        put_pod(fresh, pod);
    }
    pthread_mutex_lock(&placements->lock);
    cJSON_Delete(placements->pods);
    placements->pods = fresh;
    pthread_mutex_unlock(&placements->lock);
}

void rk_placements_enqueue(rk_placements *placements, const char *field, const char *value,
                           rk_workqueue *queue) {
    pthread_mutex_lock(&placements->lock);
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, placements->pods) {
        if (rk_json_is(pod, field, value)) {
            rk_workqueue_add(queue, rk_json_text(pod, "metadata.namespace"),
                             rk_json_text(pod, "ring"));
        }
    }
    pthread_mutex_unlock(&placements->lock);
}
