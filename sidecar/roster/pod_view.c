#include "roster/pod_view.h"

#include <stdio.h>

#include "base/text.h"

void rk_pod_view_free(rk_pod_view *view) {
    rk_pod_set_free(&view->pods);
    rk_pod_set_free(&view->reported);
    cJSON_Delete(view->terminating);
    view->terminating = NULL;
}

static bool is_disruption_target(const cJSON *pod) {
    const cJSON *conditions = rk_json_get(pod, "status.conditions");
    const cJSON *condition;
    cJSON_ArrayForEach(condition, conditions) {
        if (rk_json_is(condition, "type", "DisruptionTarget")) {
            return rk_json_is(condition, "status", "True");
        }
    }
    return false;
}

/* deletionTimestamp is on the API server's clock, so the time counts from when it was first seen.
 * A deletion cannot be undone, and its deadline only ever comes closer. */
static rk_notice notice_of(const cJSON *pod, const rk_listed_pod *known, int64_t now) {
    rk_notice notice = {0};
    if (rk_json_text(pod, "metadata.deletionTimestamp")[0]) {
        int64_t grace = rk_json_integer(pod, "metadata.deletionGracePeriodSeconds", 0);
        notice = (rk_notice){RK_NOTICE_DELETION,
                             now + RK_MIN(rk_notice_period_ms(grace), RK_PLANNED_NOTICE_MS)};
    } else if (is_disruption_target(pod)) {
        notice = (rk_notice){.source = "disruption"};
    }
    bool was_deleted = known && known->pod.notice.deadline_ms != 0;
    return was_deleted ? *rk_notice_sooner(&known->pod.notice, &notice) : notice;
}

static void put_pod(rk_pod_set *pods, const rk_pod_set *known, const cJSON *pod, int64_t now) {
    const char *uid = rk_json_text(pod, "metadata.uid");
    rk_notice notice = notice_of(pod, rk_pod_set_find(known, uid), now);
    rk_listed_pod *item = rk_pod_set_add(pods, uid);
    if (item) {
        item->pod.notice = notice;
        rk_text_copy(item->node, sizeof item->node, rk_json_text(pod, "spec.nodeName"));
    }
}

static void report(rk_pod_view *view, bool even_if_same) {
    rk_pod_set joined = {0};
    rk_pod_set_copy(&joined, &view->pods);
    for (size_t i = 0; i < joined.count; i++) {
        joined.items[i].pod.job_deleted = view->job_deleted;
        rk_notice *notice = &joined.items[i].pod.notice;
        const char *key =
            cJSON_GetStringValue(rk_json_member(view->terminating, joined.items[i].node));
        if (key && !rk_notice_given(notice)) {
            snprintf(notice->source, sizeof notice->source, "taint:%s", key);
        }
    }
    if (view->listed && (even_if_same || !rk_pod_set_equal(&joined, &view->reported))) {
        rk_pod_set_copy(&view->reported, &joined);
        rk_pod_set_report(&joined, view->handler, view->context);
    }
    rk_pod_set_free(&joined);
}

void rk_pod_view_list(rk_pod_view *view, const cJSON *pods, int64_t now) {
    rk_pod_set known = view->pods;
    view->pods = (rk_pod_set){0};
    const cJSON *pod;
    cJSON_ArrayForEach(pod, pods) {
        put_pod(&view->pods, &known, pod, now);
    }
    rk_pod_set_free(&known);
    view->listed = true;
    report(view, true);
}

void rk_pod_view_change(rk_pod_view *view, rk_kube_change change, const cJSON *pod, int64_t now) {
    if (change == RK_KUBE_DELETED) {
        rk_pod_set_remove(&view->pods, rk_json_text(pod, "metadata.uid"));
    } else {
        put_pod(&view->pods, &view->pods, pod, now);
    }
    report(view, false);
}

void rk_pod_view_spec(rk_pod_view *view, const cJSON *spec) {
    const cJSON *nodes = rk_json_member(spec, "doomedNodes");
    cJSON_Delete(view->terminating);
    view->terminating = cJSON_IsObject(nodes) ? rk_json_copy(nodes) : NULL;
    report(view, false);
}

void rk_pod_view_ring_deleted(rk_pod_view *view) {
    view->job_deleted = true;
    report(view, false);
}
